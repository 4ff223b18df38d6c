"""Pretrained models, corpora and the encoder-decoder, for the tasks that read text."""
