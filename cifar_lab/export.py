"""Write a trained model as ONNX, with its preprocessing inside, for batches of any shape."""

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.inference.options import load_models, model_parser


def main() -> None:
    parser = model_parser("export", __doc__)
    parser.add_argument(
        "--output", type=user_path, metavar="FILE", help="default: model.onnx in or beside RUN"
    )
    options = parser.parse_args()
    source = user_path(options.run)
    path = options.output or (source if source.is_dir() else source.parent) / "model.onnx"
    with console.short_errors():
        if options.output is None and path.exists():
            raise CifarLabError(f"{path} exists. Name it with --output to replace it.")
        (model,) = load_models([source], options)
        from cifar_lab.inference.onnx import export_onnx

        gap, side = export_onnx(model, path), model.image_size
        scale = (
            f" Scale images of more than 8 bits so that {model.white} is 255."
            if model.white
            else ""
        )
        console.say(
            f"Wrote {path}; in onnxruntime its logits are within {gap:.1e} of the model's.\n"
            f"Input `images`: uint8, (batch, height, width, 3), RGB. It brings them to {side} px "
            f"with data.resize={model.config.data.resize}.{scale}\n"
            "Output `logits`: (batch, classes)."
        )


if __name__ == "__main__":
    main()
