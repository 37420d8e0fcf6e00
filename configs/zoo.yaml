# The network and training schedule of the model zoo's lung_nodule_ct_detection. It needs a GPU.
# The architecture also brings SGD with Nesterov momentum, a warm-up over the first thirtieth of the run,
# the rate multiplied by 0.1 after 160 of 300 epochs, and the zoo's sampling of anchors.
architecture: resnet50
epochs: 300                      # of one step a scan
learning_rate: 0.01
batch_size: 4
patch_size: [192, 192, 80]
val_patch_size: [512, 512, 192]
val_share: 0.05
