# The built-in loss, as a choice to set beside your own: -m loss=cross_entropy,mine
_target_: null
