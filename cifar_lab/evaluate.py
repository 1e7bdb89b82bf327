"""Score a trained model: accuracy, loss, calibration, and accuracy by class."""

from typing import get_args

from cifar_lab import console
from cifar_lab.config.schema import Views
from cifar_lab.inference.options import model_parser


def main() -> None:
    parser = model_parser("evaluate", __doc__)
    add = parser.add_argument
    add("--data", metavar="PATH", help="other data, in any layout; default: the run's")
    add("--tta", choices=get_args(Views), help="test-time augmentation; default: the run's")
    add("--whole", action="store_true", help="ignore the run's trainer.limit_test_batches")
    options = parser.parse_args()
    with console.short_errors():
        from cifar_lab.inference.evaluation import evaluate, evaluation_text, own_metrics
        from cifar_lab.runs.model import load_model

        model = load_model(options.run, options.weights, options.trust_code)
        metrics = own_metrics(model, options.trust_code)
        predictions = evaluate(model, options.data, options.tta, options.whole)
        console.answer(evaluation_text(predictions, metrics))


if __name__ == "__main__":
    main()
