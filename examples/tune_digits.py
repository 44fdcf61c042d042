"""Tune a small neural network on scikit-learn's digits, stopping poor trials early.

Needs: pip install 'aliquot[tune]' scikit-learn
"""

import pickle
import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from aliquot import tune
from aliquot.tune.schedulers import ASHAScheduler
from aliquot.tune.search.optuna import OptunaSearch

TRIALS, EPOCHS = 16, 27


def train(config, training, validation):
    if checkpoint := tune.get_checkpoint():  # This trial was interrupted or has failed before.
        done, model = load(checkpoint)
    else:
        done, model = 0, MLPClassifier(random_state=0, **config)
    for epoch in range(done + 1, EPOCHS + 1):
        model.partial_fit(*training, classes=range(10))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.pkl").write_bytes(pickle.dumps((epoch, model)))
            tune.report(accuracy=model.score(*validation), checkpoint=tune.Checkpoint.from_directory(folder))


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return pickle.loads(Path(folder, "model.pkl").read_bytes())


images, digits = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, digits, test_size=0.2, random_state=0)
train_x, valid_x, train_y, valid_y = train_test_split(x, y, test_size=0.25, random_state=0)
trainable = tune.with_parameters(train, training=(train_x, train_y), validation=(valid_x, valid_y))

results = tune.Tuner(
    tune.with_resources(trainable, {"cpu": 1}),  # With a GPU model: {"cpu": 1, "gpu": 0.5}.
    param_space={
        "hidden_layer_sizes": tune.choice([(32,), (128,), (64, 64)]),
        "learning_rate_init": tune.loguniform(1e-5, 1e-1),
        "alpha": tune.loguniform(1e-6, 1),
    },
    tune_config=tune.TuneConfig(
        metric="accuracy",
        mode="max",
        num_samples=TRIALS,
        search_alg=OptunaSearch(seed=0),
        scheduler=ASHAScheduler(max_t=EPOCHS, grace_period=3, reduction_factor=3),
        reuse_actors=True,  # Import scikit-learn once for each process, not for each trial.
    ),
    run_config=tune.RunConfig(checkpoint_config=tune.CheckpointConfig(num_to_keep=1)),
).fit()

best = results.get_best_result()
epochs = results.get_dataframe()["training_iteration"].sum()
print(f"Trained {epochs} of {TRIALS * EPOCHS} epochs. Best config: {best.config}")
print(f"Accuracy on images that the sweep never saw: {load(best.checkpoint)[1].score(test_x, test_y):.3f}")
