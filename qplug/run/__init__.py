"""One comparison: plan its rows, measure each model, and collect the report."""
