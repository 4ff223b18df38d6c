"""How tables and series are read, and how the ready tasks hold out rows."""

from trueloop.rules import Rules, since


class TableRules(Rules):
    numbers_have_units: bool = since(2)  # as in 50.5 kg
    readings_are_kept: bool = since(2)  # meta holds what was guessed about the training file
    placeholders_hide_labels: bool = since(2)  # a held-out split of -1 or ? is left out
    splits_have_many_names: bool = since(2)  # such as eval.csv and test_sft; and they may come in shards
    times_come_in_parts: bool = since(2)  # year, month, day and hour, in a column each

    held_out_rows_are_new: bool = since(3)  # before, --seed drew them by position, and none was recorded
    sizes_are_limited: bool = since(3)  # an older run must still get at its data
    reads_rare_times: bool = since(3)  # 2019 Q4, 201912, a spreadsheet's day numbers, and local time
    infinity_is_blank: bool = since(3)
    stray_words_are_errors: bool = since(3)  # in a column of measured numbers; before, they made it categories
    refuses_unusable_data: bool = since(3)  # a second training file, a file without labels, a class for each row
    series_share_a_clock: bool = since(3)  # all are cut at the same times
    a_value_takes_one_bin: bool = since(3)
    two_classes_train_shorter: bool = since(3)

    copies_are_records: bool = since(4)  # before, all equal inputs were copies, and they chained groups together
    finds_unrecorded_rows: bool = since(4)  # those that --init-from trained on, if it kept no record
    ids_are_observed: bool = since(4)  # before, a name or a look was enough
    centuries_are_kept: bool = since(4)  # before, each split and file chose its own for years of two digits
    points_may_mark_thousands: bool = since(4)  # 1.250 beside 870, whatever the delimiter
    follows_summer_time: bool = since(4)  # days or months in UTC, whose hour moves twice a year
    case_makes_no_category: bool = since(4)  # FEMALE is female
    titles_name_no_split: bool = since(4)  # dog-training.csv is a table like any other
    refuses_lists_of_labels: bool = since(4)
    starts_as_last_season: bool = since(4)  # so that `forecast` keeps no worse weights as its best
