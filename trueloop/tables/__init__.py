"""Reading tables and time series as people save them, and writing predictions."""
