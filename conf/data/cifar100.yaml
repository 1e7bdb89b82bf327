name: cifar100
download:
  file: cifar-100-python.tar.gz
  md5: eb9058c3a382ffc7106e4002c42a8d85
  mirrors:
    - https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz
    - https://zenodo.org/records/10089977/files/cifar-100-python.tar.gz?download=1
