# How the classifiers in models/model.pt were trained. models/README.md gives the command.
steps: 4000
val_share: 0
trainer#validation: $@study.validation  # whole scans are too few to spare any, so the data lists' own set the threshold
