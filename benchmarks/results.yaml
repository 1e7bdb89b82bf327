sprint90:
  command: python -m benchmarks.recipe sprint90 sprint90@c039d8f --seeds 30 31 32 33 34 --earlier-runs 1
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | sprint90 | 30 | 89.04 | 90.33 | 74.3 | 7.9 | 1.26 |
    | sprint90@c039d8f | 30 | 89.47 | 90.80 | 99.3 | 8.1 | 1.40 |
    | sprint90 | 31 | 89.17 | 90.61 | 77.3 | 7.2 | 1.33 |
    | sprint90 | 32 | 89.11 | 90.53 | 77.0 | 7.2 | 1.34 |
    | sprint90 | 33 | 88.98 | 90.74 | 79.8 | 7.3 | 1.27 |
    | sprint90 | 34 | 89.09 | 90.51 | 81.8 | 7.5 | 1.47 |
  machine: 2 cores of Intel Xeon (AVX512, AMX)
sprint94:
  command: python -m benchmarks.recipe sprint94 --seeds 80
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | sprint94 | 80 | 92.95 | 94.13 | 444.2 | 24.6 | 1.82 |
  machine: 1 core of AMD EPYC (AVX512)
sprint94_beside_the_release:
  command: python -m benchmarks.recipe sprint94 sprint94@c039d8f --seeds 81 82 --earlier-runs 1
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | sprint94 | 81 | 92.86 | 94.07 | 663.5 | 19.2 | 1.81 |
    | sprint94@c039d8f | 81 | 93.08 | 93.99 | 790.3 | 25.0 | 1.71 |
    | sprint94 | 82 | 92.86 | 94.23 | 644.2 | 18.1 | 1.80 |
  machine: 1 core of AMD EPYC (AVX2)
sprint95:
  command: python -m benchmarks.recipe sprint95 --seeds 80 81
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | sprint95 | 80 | 94.47 | 95.15 | 3099.4 | 21.7 | 2.40 |
    | sprint95 | 81 | 94.47 | 95.06 | 3055.1 | 22.6 | 2.39 |
  machine: 1 core of AMD EPYC (AVX2)
sprint95_8:
  command: python -m benchmarks.recipe sprint95_8 --seeds 92
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | sprint95_8 | 92 | 95.04 | 95.83 | 5386.2 | 22.3 | 3.21 |
  machine: 2 cores of AMD EPYC, Zen 3 (AVX2)
sprint75_cifar100:
  command: python -m benchmarks.recipe sprint75_cifar100 --seeds 90 91
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | sprint75_cifar100 | 90 | 75.14 |  | 1836.8 | 30.2 | 2.12 |
    | sprint75_cifar100 | 91 | 75.04 |  | 1838.8 | 30.2 | 2.10 |
  machine: 1 core of AMD EPYC (AVX2)
sprint75_cifar100_beside_the_release:
  command: python -m benchmarks.recipe sprint75_cifar100 sprint94@c039d8f --seeds 92
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | sprint75_cifar100 | 92 | 75.64 |  | 1006.1 | 19.9 | 2.14 |
    | sprint94@c039d8f | 92 | 93.19 | 94.11 | 468.9 | 18.8 | 1.86 |
  machine: 2 cores of AMD EPYC, Zen 3 (AVX2)
fast90:
  command: python -m benchmarks.recipe fast90 --seeds 20 21 22 23 24
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | fast90 | 20 | 89.01 | 90.39 | 80.2 | 6.3 | 1.41 |
    | fast90 | 21 | 88.83 | 89.77 | 80.0 | 8.7 | 1.60 |
    | fast90 | 22 | 88.78 | 90.03 | 83.0 | 7.7 | 1.41 |
    | fast90 | 23 | 88.99 | 89.94 | 70.3 | 7.5 | 1.41 |
    | fast90 | 24 | 89.58 | 90.47 | 86.9 | 6.2 | 1.47 |
  machine: 2 cores of AMD EPYC (AVX512)
fast94:
  command: python -m benchmarks.recipe fast94 --seeds 20 21 22
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | fast94 | 20 | 93.27 | 94.03 | 616.9 | 24.3 | 1.89 |
    | fast94 | 21 | 93.44 | 94.06 | 610.8 | 22.9 | 1.85 |
    | fast94 | 22 | 93.20 | 93.96 | 621.6 | 24.2 | 1.85 |
  machine: 2 cores of AMD EPYC (AVX2)
gpu94:
  command: python -m benchmarks.recipe gpu94 --seeds 20
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | gpu94 | 20 | 93.14 | 93.95 | 350.8 | 9.6 | 3.06 |
  machine: 2 cores of Intel Xeon (AVX512)
default:
  command: python -m benchmarks.recipe default --seeds 20 21 22
  output: |
    | Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |
    |---|---|---|---|---|---|---|
    | default | 20 | 78.03 |  | 76.6 | 9.0 | 1.35 |
    | default | 21 | 77.86 |  | 75.3 | 7.4 | 1.46 |
    | default | 22 | 77.58 |  | 72.1 | 7.1 | 1.77 |
  machine: 2 cores of Intel Xeon (AVX512)
ladder:
  command: python -m benchmarks.ladder
  output: |
    | Recipe | Seconds | Range | Limit | Share of the limit |
    |---|---|---|---|---|
    | default | 80 | 76 to 81 | 12 | 15% |
    | fast90 | 98 | 91 to 104 | 27 | 28% |
    | sprint90 | 71 | 65 to 80 | 21 | 30% |
    | gpu94 | 446 | 403 to 448 | 226 | 51% |
    | fast94 | 582 | 526 to 589 | 283 | 49% |
    | sprint94 | 408 | 360 to 416 | 166 | 41% |
    | sprint95 | 1783 | 1676 to 1817 | 907 | 51% |
    | sprint95_8 | 5555 | 5491 to 5566 | 3205 | 58% |
    | sprint75_cifar100 | 928 | 920 to 1005 | 455 | 49% |
    | The peer, in fp32 | 1953 | 1899 to 1973 |  |  |
  machine: 2 cores of AMD EPYC, Zen 3 (AVX2)
amx:
  command: python -m benchmarks.ladder --recipes default fast90 sprint90 gpu94 fast94 sprint94
  output: |
    | Recipe | Seconds | Range | Limit | Share of the limit |
    |---|---|---|---|---|
    | default | 75 | 74 to 80 | 7 | 10% |
    | fast90 | 113 | 105 to 115 | 17 | 15% |
    | sprint90 | 59 | 59 to 61 | 7 | 12% |
    | gpu94 | 410 | 383 to 411 | 140 | 34% |
    | fast94 | 552 | 527 to 562 | 176 | 32% |
    | sprint94 | 332 | 304 to 347 | 83 | 25% |
    | sprint90 without AMX | 82 | 76 to 83 | 13 | 16% |
    | sprint94 without AMX | 441 | 436 to 451 | 143 | 32% |
    | The peer, in bf16 | 742 | 553 to 781 |  |  |
  machine: 2 cores of Intel Xeon (AVX512, AMX)
  note: '`sprint94` had the network and the schedule of commit c039d8f.'
fast90_ingredients:
  command: |
    python -m benchmarks.trial fast90 'None: ' 'Another seed: seed=101' \
      'No whitening: model.whitening=false' \
      'SGD for Muon, at the one rate tried: optimizer.name=sgd optimizer.lr=0.3 optimizer.weight_decay=1e-3' \
      'Full-size images, for about the same FLOPs: data.augment.resolutions=[32] trainer.max_epochs=4' \
      'Random flips for alternating ones: data.augment.flip=random'
  note: The code was that of commit 71f279e, whose kernels differ in rounding alone.
  output: |
    | Change | Overrides | Accuracy | Loss |
    |---|---|---|---|
    | None |  | 89.25% | 0.329 |
    | Another seed | `seed=101` | 89.08% | 0.328 |
    | No whitening | `model.whitening=false` | 88.02% | 0.370 |
    | SGD for Muon, at the one rate tried | `optimizer.name=sgd optimizer.lr=0.3 optimizer.weight_decay=1e-3` | 88.37% | 0.361 |
    | Full-size images, for about the same FLOPs | `data.augment.resolutions=[32] trainer.max_epochs=4` | 88.62% | 0.343 |
    | Random flips for alternating ones | `data.augment.flip=random` | 88.86% | 0.336 |
  machine: 2 cores of AMD EPYC (AVX2)
sprint90_ingredients:
  command: |
    python -m benchmarks.trial sprint90 'None: ' \
      'No hard examples: data.hard_examples.passes=1' \
      "fast90's head: model.pooling=max loss.label_smoothing=0.2"
  output: |
    | Change | Overrides | Accuracy | Loss |
    |---|---|---|---|
    | None |  | 88.94% | 0.332 |
    | No hard examples | `data.hard_examples.passes=1` | 88.21% | 0.351 |
    | fast90's head | `model.pooling=max loss.label_smoothing=0.2` | 89.40% | 0.333 |
  machine: 2 cores of Intel Xeon (AVX512)
  note: The recipe was that of commit c039d8f, with 5 epochs and a narrower last group.
kernels:
  command: python -m benchmarks.kernels
  output: |
    | Network | Batch | Kernels | torch | Ratio | torch, bf16 | Ratio | Faster setting |
    |---|---|---|---|---|---|---|---|
    | `simple_cnn` | 128 | 2,547.7 | 1,118.1 | 2.24 (1.90 to 2.39) | 2,074.1 | 1.21 (1.17 to 1.36) | `trainer.precision=32` |
    | `resnet20` | 128 | 581.3 | 377.6 | 1.52 (1.49 to 1.67) | 630.6 | 0.92 (0.89 to 1.02) | `trainer.precision=bf16` |
    | `layer10_cnn` | 64 | 197.2 | 87.4 | 2.29 (2.23 to 2.55) | 193.1 | 1.05 (0.93 to 1.15) | `trainer.precision=32` |
    | `wrn` | 32 | 13.4 | 5.2 | 2.59 (2.44 to 2.68) | 12.9 | 1.04 (1.04 to 1.08) | `trainer.precision=32` |
    | `fast90` | 192 | 2,407.0 | 1,017.9 | 2.33 (2.20 to 2.36) | 1,848.5 | 1.30 (1.25 to 1.34) | `trainer.precision=32` |
    | `fast94` | 500 | 776.7 | 229.3 | 3.39 (3.29 to 3.43) | 468.5 | 1.66 (1.62 to 1.76) | `trainer.precision=32` |
  machine: 2 cores of Intel Xeon (AVX512)
  note: That machine's bf16 runs on AMX. On an AMD EPYC with fast bf16, the ratios to bf16 were 1.07 to 2.14.
stock:
  command: python -m benchmarks.speed --models simple_cnn
  output: |
    Intel(R) Xeon(R) Processor (AVX512), 2 cores, tuned path in 32-true

    | Model | Batch | Rounds | Stock | cifar_lab | Bare loop | To stock | To bare loop |
    |---|---|---|---|---|---|---|---|
    | `simple_cnn` | 128 | 15 | 1,144.3 | 3,367.4 | 3,328.3 | 2.96 (2.67 to 3.56) | 0.99 (0.88 to 1.21) |
  machine: 2 cores of Intel Xeon (AVX512)
augmentation:
  command: python -m benchmarks.augmentation
  output: |
    | Crop, flip, normalisation, and | Images/s |
    |---|---|
    | nothing | 97,845 |
    | `cutout=16` | 78,931 |
    | `brightness=0.2 contrast=0.2` | 91,727 |
    | `mixup=1` | 34,420 |
    | `cutmix=1` | 46,081 |
    | `policy=trivial` | 6,308 |
    | `policy=rand` | 3,858 |
  machine: 2 cores of Intel Xeon (AVX512)
memory:
  command: python -m benchmarks.memory --steps 10 --test-batches 4
  output: |
    | Setting | Activations | Fewer by | Peak memory | Images/s | Steps | Test accuracy |
    |---|---|---|---|---|---|---|
    | plain fp32 | 513.3 MB | 1.0x | 2,053 MB | 232.2 | 10 | 6.8% |
    | checkpointing | 123.3 MB | 4.2x | 2,042 MB | 207.7 | 10 | 6.8% |
    | 4 micro-batches | 128.3 MB | 4.0x | 1,452 MB | 230.1 | 10 | 16.2% |
    | checkpointing, 4 micro-batches | 30.8 MB | 16.7x | 1,566 MB | 165.5 | 10 | 16.2% |
    | plain fp32, `keep_memory=false` | 513.3 MB | 1.0x | 1,689 MB | 174.4 | 10 | 6.8% |
    | checkpointing, `keep_memory=false` | 123.3 MB | 4.2x | 1,315 MB | 133.5 | 10 | 6.8% |
    | bf16 | 330.1 MB | 1.6x | 1,620 MB | 107.9 | 10 | 10.4% |
    | all three | 15.6 MB | 32.9x | 1,249 MB | 70.3 | 10 | 16.4% |
  machine: 2 cores of Intel Xeon (AVX512)
scaling:
  command: python -m benchmarks.scaling
  output: |
    | Processes | Images/s | To one process |
    |---|---|---|
    | 2 ddp ranks | 299.9 | 0.83 (0.73 to 0.92) |
    | one process, 2 threads | 360.7 | 1.00 (1.00 to 1.00) |
    | 2 Hogwild workers | 344.4 | 0.95 (0.83 to 1.08) |
  machine: 2 cores of Intel Xeon (AVX512)
hogwild:
  command: |
    folder=$(mktemp -d)
    python -m cifar_lab.train -m +experiment=hogwild trainer.max_epochs=1 seed=0,1,2 \
      trainer.share_optimizer_state=false,true sweep.reuse=false hydra.sweep.dir=$folder > /dev/null
    python -m cifar_lab.report $folder | head -10
  output: |
    test_accuracy in % of hogwild on CIFAR-10: means over seeds, with 95% intervals
    from Student's t.

    trainer.share_optimizer_state  n  mean   deviation  interval        ensemble
    false                          3  59.26  0.43       58.19 to 60.33  60.90
    true                           3  54.28  0.89       52.07 to 56.49  55.60

    trainer.share_optimizer_state  difference  its interval    verdict   pairs
    false                          -           -               baseline  -
    true                           -4.98       -7.59 to -2.38  lower     3
  machine: 2 cores of Intel Xeon (AVX512)
soak:
  command: |
    python -m benchmarks.soak --kills 200 --devices 1
    python -m benchmarks.soak --kills 200 --devices 2
  output: |
    Survived 200 kills: every tensor and metrics.csv are identical.
    Survived 200 kills: every tensor and metrics.csv are identical.
  machine: 2 cores of Intel Xeon (AVX512)
  note: The first line is for one rank, and the second for two.
focal:
  command: |
    folder=$(mktemp -d)
    sed -n '/^# focal.py/,/^```/p' docs/ideas.md | sed '$d' > $folder/focal.py
    cd $folder
    python -m cifar_lab.train -m +experiment=fast90 loss._target_=null,focal.focal_loss \
      'seed=range(10)' hydra.sweep.dir=outputs/focal > /dev/null
    python -m cifar_lab.report outputs/focal | head -10
  output: |
    test_accuracy in % of fast90 on CIFAR-10: means over seeds, with 95% intervals
    from Student's t.

    loss._target_     n   mean   deviation  interval        with TTA  ensemble
    (cross-entropy)   10  89.05  0.25       88.87 to 89.23  90.18     91.06
    focal.focal_loss  10  88.81  0.16       88.70 to 88.93  90.00     91.07

    loss._target_     difference  its interval    verdict   pairs
    (cross-entropy)   -           -               baseline  -
    focal.focal_loss  -0.23       -0.41 to -0.06  lower     10
  machine: 2 cores of Intel Xeon @ 2.60GHz (AVX512)
  note: The report was that of commit c039d8f, whose intervals were Student's alone. Today's have the same means, and may be a little wider.
first_verdict:
  command: |
    folder=$(mktemp -d)
    sed -n '/^# rare.py/,/^```/p' docs/getting-started.md | sed '$d' > $folder/rare.py
    cd $folder
    python -m cifar_lab.train -m +experiment=demo data.imbalance=100 trainer.max_epochs=10 \
      loss._target_=null,rare.adjusted_loss seed=0,1,2,3,4 hydra.sweep.dir=outputs/rare > /dev/null
    python -m cifar_lab.report outputs/rare | head -10
  output: |
    test_accuracy in % of demo on synthetic shapes (not CIFAR-10): means over seeds,
    with 95% intervals from Student's t.

    loss._target_       n  mean   deviation  interval        ensemble
    (cross-entropy)     5  72.04  2.29       69.20 to 74.88  73.80
    rare.adjusted_loss  5  89.04  5.76       81.89 to 96.19  96.60

    loss._target_       difference  its interval     verdict   pairs
    (cross-entropy)     -           -                baseline  -
    rare.adjusted_loss  +17.00      +7.59 to +26.41  higher    5
  machine: 1 core of AMD EPYC (AVX2)
forecast:
  command: python -m benchmarks.forecast
  output: |
    | Run | Expected s | Took s | Ratio | Expected peak | Peak | Ratio | Turned on |
    |---|---|---|---|---|---|---|---|
    | default | 65 | 65 | 1.01 | 1.46 GB | 1.42 GB | 1.03 |  |
    | fast90 | 80 | 77 | 1.03 | 1.49 GB | 1.40 GB | 1.06 |  |
    | signature | 106 | 151 | 0.70 | 4.76 GB | 4.31 GB | 1.10 | `model.gradient_checkpointing=true trainer.keep_memory=false` |

    The runs could have 12.00 GB of memory.
  machine: 2 cores of Intel Xeon (AVX512)
norm_batch:
  command: python -m benchmarks.norm_batch
  output: |
    In groups of 64, resnet20 trains 624 images/s against 608, a ratio of 1.03 (0.88 to 1.04).
  machine: 2 cores of AMD EPYC (AVX2)
overhead:
  command: python -m benchmarks.overhead
  output: |
    | Measure | Seconds |
    |---|---|
    | To the first line of a sweep of 20 jobs | 0.8 |
    | Added by the sweep to each job | 0.6 |
    | `report --html` on 500 runs in 100 groups | 21.4 |
    | `report --html` on 500 runs in 500 groups | 25.0 |
  machine: 2 cores of Intel Xeon (AVX512)
start:
  command: python -m benchmarks.start
  output: |
    | `c039d8f` | This checkout | Ratio |
    |---|---|---|
    | 5.59 s | 4.22 s | 0.78 (0.66 to 0.80) |
  machine: 2 cores of Intel Xeon (AVX512)
checking:
  command: python -m benchmarks.checking
  output: |
    | Finished jobs | `c039d8f` | This checkout | Added |
    |---|---|---|---|
    | 100 | 17.3 s | 7.1 s | -10.2 s |
  machine: 2 cores of Intel Xeon (AVX512)
seeds:
  command: python -m benchmarks.seeds
  output: |
    | Seed | Seconds apart from training | Of these, compiling | Share of the first |
    |---|---|---|---|
    | 0 | 117.0 | 107.6 | 100.0% |
    | 1 | 12.0 | 10.7 | 10.3% |
    | 2 | 11.4 | 10.0 | 9.7% |

    Alone, seed 2 gives the same weights, and compiles for 11.3 s with the cache that the sweep left on disk.
  machine: 2 cores of Intel Xeon (AVX512)
stopping:
  command: python -m benchmarks.stopping
  output: |
    | Pairing | Noise floor | False, 2 arms | False, 5 arms | With ordinary intervals | Seeds for 1 deviation | For 2 | For 4 |
    |---|---|---|---|---|---|---|---|
    | With | Unknown | 4.7% | 4.5% | 18.4% and 19.6% | 8.9 | 5.3 | 3.8 |
    | With | Known | 1.3% | 0.7% | 9.3% and 6.1% | 9.3 | 5.3 | 3.8 |
    | Without | Unknown | 4.7% | 4.5% | 18.4% and 19.6% | 10.3 | 7.0 | 4.3 |
    | Without | Known | 1.3% | 0.7% | 9.3% and 6.1% | 10.8 | 7.1 | 4.3 |
  machine: 2 cores of Intel Xeon (AVX512)
loading:
  command: python -m benchmarks.loading
  output: |
    | 600,000 images as | `c039d8f` | This checkout | Ratio | Peak beside torch's own | Over the pixels |
    |---|---|---|---|---|---|
    | Python batches | 13.4 s | 15.3 s | 1.16 (0.94 to 1.17) | 2.16 GB | 1.17 |
    | The same in an archive | 20.5 s | 23.0 s | 1.10 (1.08 to 1.12) | 2.16 GB | 1.17 |
    | One .npz, channels first, with no split | 17.8 s | 19.7 s | 1.10 (1.00 to 1.12) | 2.01 GB | 1.09 |
  machine: 2 cores of AMD EPYC (AVX2)
audit:
  command: python -m benchmarks.audit
  output: |
    Of the first 100 suspects, 87 were changed.
    Of all 787 suspects among 6,000 images, 178 were.
  machine: 2 cores of Intel Xeon (AVX512)
photos:
  command: python -m benchmarks.photos
  output: |
    | Start | Held-out photos | The other images | Range over seeds |
    |---|---|---|---|
    | `init_from=RUN_DIR` | 78.3% | 75.6% | 75.1% to 76.5% |
    | From scratch, the default network | 54.4% | 55.5% | 54.6% to 56.0% |
    | From scratch, `+experiment=fast90` | 65.0% | 61.1% | 60.4% to 61.6% |
  machine: 1 core of AMD EPYC (AVX2)
finetune:
  command: python -m cifar_lab.train +experiment=finetune data.subset=5000 data.val_size=0 | grep "^Test acc"
  output: |
    Test accuracy 89.31% on 10,000 images; data: CIFAR-10, and outside data through the published weights of resnet18.a1_in1k
  machine: 1 core of Intel Xeon (AVX512)
vit:
  command: python -m cifar_lab.train +experiment=vit | grep -E "^(Epoch [0-9/]+ |Test acc)" | cut -d"|" -f1-3
  output: |
    Epoch 1/3 | train 35.7%, loss 1.735 | val 42.7%, loss 1.549
    Epoch 2/3 | train 51.2%, loss 1.353 | val 53.2%, loss 1.276
    Epoch 3/3 | train 58.9%, loss 1.145 | val 59.8%, loss 1.122
    Test accuracy 59.65% on 10,000 images; data: CIFAR-10
  machine: 1 core of Intel Xeon (AVX512)
resnet9:
  command: python -m cifar_lab.train +experiment=resnet9 seed=70 | grep "^Test acc"
  output: |
    Test accuracy 94.03% on 10,000 images; data: CIFAR-10
  machine: 1 core of AMD EPYC (AVX512)
suspects:
  command: |
    folder=$(mktemp -d)
    python -m cifar_lab.train +experiment=fast90 hydra.run.dir=$folder > /dev/null
    python -m cifar_lab.audit $folder
  output: |
    112 suspects among 10,000 test images, by 1 run.
    The suggestions are model-labelled. Many suspects are merely hard, so look before you act.

    index  given_label  suggested_label  score
    5342   cat          frog             0.9932
    2858   truck        automobile       0.9887
    9539   cat          frog             0.9857
    8792   bird         cat              0.9839
    8996   bird         frog             0.9837
    5138   ship         airplane         0.9824
    8111   deer         horse            0.9823
    2976   bird         deer             0.9809
    1314   bird         ship             0.9804
    3107   bird         dog              0.9787
  machine: 2 cores of AMD EPYC (AVX2)
  note: That copy of CIFAR-10 was not in the official order, so your indices will differ.
adversarial:
  command: python -m benchmarks.methods adversarial
  output: |
    attack/accuracy in % of fast90, trained on CIFAR-10 and scored by pgd
    epsilon=8/255 steps=20 restarts=1 --limit 2000, on 2,000 images: means over
    seeds, with 95% intervals from Student's t.

    module._target_          n  mean   deviation  interval
    cifar_lab.Classifier     1  0.35   -          -
    adversarial.Adversarial  1  42.95  -          -

    module._target_          difference  its interval  verdict      pairs
    cifar_lab.Classifier     -           -             baseline     -
    adversarial.Adversarial  +42.60      -             cannot tell  -
  machine: 1 core of AMD EPYC (AVX512)
ticket:
  command: python -m benchmarks.methods ticket
  output: |
    test_accuracy in % on CIFAR-10: means over seeds, with 95% intervals from
    Student's t.

    name    module.rewind  n  mean   deviation  interval        ensemble
    dense   -              3  78.40  0.13       78.09 to 78.72  79.58
    sparse  false          3  75.31  0.32       74.53 to 76.09  76.78
    sparse  true           3  80.03  0.52       78.74 to 81.32  81.52

    name    module.rewind  difference  its interval    verdict   pairs
    dense   -              +3.09       +1.61 to +4.57  higher    3
    sparse  false          -           -               baseline  -
    sparse  true           +4.72       +2.37 to +7.07  higher    3
  machine: 1 core of AMD EPYC (AVX512)
simclr:
  command: python -m benchmarks.methods simclr
  output: |
    test_accuracy in % on CIFAR-10: means over seeds, with 95% intervals from
    Student's t.

    init_from       n  mean   deviation  interval
    outputs/random  1  29.51  -          -
    outputs/simclr  1  46.27  -          -

    init_from       difference  its interval  verdict      pairs
    outputs/random  -           -             baseline     -
    outputs/simclr  +16.76      -             cannot tell  -
  machine: 1 core of AMD EPYC (AVX512)
forgetting:
  command: python -m benchmarks.methods forgetting | head -9
  output: |
    test_accuracy in % of fast90 on CIFAR-10: means over seeds, with 95% intervals
    from Student's t.

    Group 1: data.subset=0.6
    Group 2: data.subset=kept.csv

    group  n  mean   deviation  interval        with TTA  ensemble
    1      3  87.70  0.31       86.92 to 88.48  88.52     89.29
    2      3  88.59  0.21       88.07 to 89.11  89.87     90.04
  machine: 1 core of AMD EPYC (AVX512)
