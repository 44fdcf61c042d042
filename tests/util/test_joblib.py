import os

import pytest

joblib = pytest.importorskip("joblib")

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture(autouse=True)
def registered():
    from aliquot.util.joblib import register, register_ray

    register()
    register_ray()


@pytest.mark.parametrize("n_jobs", [1, -1])
def test_calls_run_as_tasks_with_the_given_options(n_jobs):
    with joblib.parallel_config(backend="aliquot", num_gpus=1):
        seen = joblib.Parallel(n_jobs)(joblib.delayed(os.getenv)("CUDA_VISIBLE_DEVICES") for _ in range(3))

    assert set(seen) <= set("0123")  # Not None, as here, nor empty, as with no GPU.


def test_an_error_keeps_its_type_and_leaves_the_backend_working():
    with joblib.parallel_config(backend="ray", ray_remote_args={"num_cpus": 1}):
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel()(joblib.delayed(divmod)(1, x) for x in range(-50, 50))

        assert joblib.Parallel()(joblib.delayed(abs)(-x) for x in range(500)) == list(range(500))


@pytest.mark.slow
def test_a_scikit_learn_search_scores_as_it_does_in_one_process():
    pytest.importorskip("sklearn")
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def scores(scoring=None):
        search = GridSearchCV(SVC(), {"C": [0.1, 1]}, cv=2, scoring=scoring, refit=False)
        return search.fit(*load_digits(return_X_y=True)).cv_results_["split0_test_score"].tolist()

    alone = scores()
    with joblib.parallel_config(backend="aliquot", n_jobs=2):
        assert scores() == alone
        assert os.getpid() not in scores(lambda *_: os.getpid())
