# A first result in a minute or two on two CPU cores. The demo trains with it.
epochs: 12                # of 25 steps each, on a small data set
patch_size: [48, 48, 48]  # under half the work of the default
val_interval: 6
mining_interval: 5        # two searches for hard negatives
