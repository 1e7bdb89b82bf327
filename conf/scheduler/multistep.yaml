name: multistep
