# How models/model.pt was trained. Give it the scans, their excluded findings and --library; see models/README.md.
second_stage: false  # train_second_stage adds it
epochs: 54
steps_per_epoch: 200
val_share: 0         # all six scans are needed for their vessels and hila
mining_interval: 2
average_decay: 0.999
