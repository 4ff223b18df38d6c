#!/bin/bash
# A study from end to end: which learning rate best predicts house prices, and how good is the result?
#
#     bash examples/study.sh
#
# The table is California Housing: 20,640 districts of the 1990 US census, compiled by Pace and Barry. Get housing.csv
# from github.com/ageron/data, and put it beside train.py. Afterwards, study_predict.py uses the winning models.
set -eu

## Train
# A tenth of the rows is set aside for testing, the same in all 15 runs. The rest is cut into five parts, and each run
# validates on one of them. It takes about four minutes on one CPU core. A second start trains only what is missing.
for lr in 0.001 0.005 0.025; do
  for fold in 0 1 2 3 4; do
    python train.py --task tabular --data housing.csv --target median_house_value --epochs 10 \
      --lr $lr --folds 5 --fold $fold --out runs/housing/lr$lr-fold$fold
  done
done

## Choose on validation
# The five folds of a rate share a row, and the best row comes first. --scores keeps the test scores out of sight.
#      --lr   --fold  runs  status    val/rmse      folder
#   1  0.025  0..4    5     finished  48124 ± 1630  runs/housing/lr0.025-fold0
#   2  0.005  0..4    5     finished  50243 ± 1742  runs/housing/lr0.005-fold0
#   3  0.001  0..4    5     finished  54830 ± 1774  runs/housing/lr0.001-fold0
# The error is in dollars. The highest rate wins, so a longer study would also try a higher one.
trueloop compare runs/housing/* --scores val/rmse

## Read the test score
# The winner's five models miss the test rows by about $48,400. That is the figure to report, since the validation rows
# have chosen both the rate and each run's best weights. Its spread is that between the five models, and does not
# include the luck of the test rows.
trueloop compare runs/housing/lr0.025-* --scores test/rmse
