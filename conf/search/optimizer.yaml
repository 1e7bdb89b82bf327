# python -m cifar_lab.train -m +search=optimizer
trials: 20
metric: val_accuracy
space:
  optimizer.lr: tag(log, interval(0.0003, 0.03))
  optimizer.weight_decay: tag(log, interval(1e-6, 1e-3))
  data.batch_size: 64,128,256
