"""How images are read and split."""

from trueloop.rules import Rules, since


class ImageRules(Rules):
    knows_all_split_names: bool = since(2)
    skips_hidden_labels: bool = since(2)
    crops_as_pretrained: bool = since(2)  # before, a timm model's images were stretched
    fits_pixel_ranges: bool = since(3)  # of 16-bit and float pixels
    refuses_splits_as_classes: bool = since(3)
    keeps_copies_together: bool = since(3)  # before, --seed drew the held-out images by their positions
    plain_photos_differ: bool = since(4)  # before, all that looked the same when small were copies
    titles_name_no_split: bool = since(4)  # dog-training/ is a class like any other
