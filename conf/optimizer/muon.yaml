# Muon on the convolution filters at `lr`, and Nesterov SGD on the rest at their own rates.
name: muon
lr: 0.1
momentum: 0.85
nesterov: true
matrices: {lr: 0.05}
biases: {lr: 0.05}
