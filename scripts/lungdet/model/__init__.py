"""Networks, anchors, matching, the loss, the detector and its weights files."""
