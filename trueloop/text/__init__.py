"""What the GPT in train.py leans on: reading and caching text, cutting it into rows, and sampling."""
