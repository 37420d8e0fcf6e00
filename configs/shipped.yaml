# How the detector in models/model.pt was trained. models/README.md gives the command.
second_stage: false  # train_second_stage adds it
epochs: 70
steps_per_epoch: 200
val_share: 0         # all scans are needed for their vessels and hila
mining_interval: 5
average_decay: 0.999
