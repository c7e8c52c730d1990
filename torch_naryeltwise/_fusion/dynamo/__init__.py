"""The front end of `torch.compile`, which gets its graphs and their guards from Dynamo."""
