"""The schedulers of `torch.optim.lr_scheduler` and transformers, as functions of the number of earlier updates."""
