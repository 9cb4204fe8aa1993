"""Train the factors: Stage I one layer at a time, then Stage II end to end."""
