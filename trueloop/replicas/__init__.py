"""The runtime of --strategy. An algorithm works with a `Replica`, and train.py talks to `rounds.Replicas`."""
