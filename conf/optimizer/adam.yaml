name: adam
lr: 0.003
