# How the second stage in models/model.pt was trained. models/README.md gives the command.
second_stage: false  # start from the detector alone
steps: 6000
mass_steps: 13600
val_share: 0
trainer#validation: $@study.validation  # whole scans are too few to spare any, so the data lists' own set the threshold
