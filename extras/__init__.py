"""What few runs need, a file each. train.py loads one only when a setting asks for it."""
