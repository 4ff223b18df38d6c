"""Predict with the five models that won in study.sh.

    python examples/study_predict.py

Each fold left a model. You may use one, or average all five as here.
"""

import pandas as pd

import trueloop

districts = pd.read_csv("housing.csv").drop(columns="median_house_value").head()  # stands in for new rows
runs = [trueloop.load(f"runs/housing/lr0.025-fold{fold}") for fold in range(5)]
prices = sum(run.predict(districts)["prediction"] for run in runs) / len(runs)
print(prices)
