"""How text is read and split, and how a language model learns from it."""

from trueloop.rules import Rules, since


class TextRules(Rules):
    reads_token_files: bool = since(2)  # those of nanoGPT's prepare.py
    guesses_code_pages: bool = since(2)  # and keeps them in meta; before, the GPT took all but Unicode for cp1252
    knows_all_split_names: bool = since(2)
    trusts_chardet: bool = since(3)  # before, UTF-8 was tried first, and then a guess of our own
    reads_ndjson: bool = since(3)  # as records, and not as plain text
    holds_out_named_files: bool = since(3)  # even where no file is named train
    held_out_text_is_new: bool = since(3)
    refuses_faults: bool = since(3)  # such as a huge record, or a --text-column without effect
    short_lines_recur: bool = since(4)  # by chance, so a text of them is a copy only in the same order
    titles_name_no_split: bool = since(4)  # dog-training.txt is a book like any other


class LanguageRules(Rules):
    finds_conversations: bool = since(2)  # without --messages
    packs_rows: bool = since(2)  # which moves dropout's noise
    labels_follow_the_head: bool = since(2)  # of a pretrained classifier; before, they were sorted
    reads_all_of_a_chat: bool = since(3)  # calls, reasoning, weights and pairs of lists; before, roles and contents
    fits_the_template: bool = since(3)  # what a chat template would drop is put in its words, or refused
    skips_bad_examples: bool = since(3)  # those that a preference file marks
    tokenizes_in_context: bool = since(3)  # no second start or end token, and no space before a completion
    cuts_before_tokenizing: bool = since(3)
    learns_special_tokens: bool = since(3)  # under --lora too, and --predict shows them
    finds_ratings: bool = since(3)  # without --problem
    knows_rows_of_model: bool = since(3)  # those that a --model of our own runs was trained on
    refuses_faults: bool = since(3)  # such as a model that lacks weights
    reads_any_text_part: bool = since(4)  # whichever field holds its words, and a message's loss_weight
    refuses_lists_of_labels: bool = since(4)


NEWEST = LanguageRules()
