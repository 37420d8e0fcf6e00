# How models/measurement.pt was trained. models/measurement.md gives the command.
measurement: false
steps: 16000
# Radiologists draw outside the true edge. Following them further would put drawn ellipsoids over 12% and 5% off.
trainer#max_shifts: [-0.06, 0.15]
