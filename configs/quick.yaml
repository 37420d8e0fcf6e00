# A first result in about two minutes on two CPU cores. The demo trains with it.
epochs: 20                # of 25 steps each, on a small data set
patch_size: [48, 48, 48]  # under half the work of the default
val_interval: 10
mining_interval: 7        # two searches for hard negatives
