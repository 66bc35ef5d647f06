"""Progress bars and callbacks. Only this file touches scikit-learn's experimental callback API."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

from sklearn.callback import CallbackSupportMixin, with_callbacks

from fastml._base import Estimator
from fastml._solvers.progress import Progress
from fastml._typing import Data

Result = TypeVar("Result")
Attributes = Callable[[Any], dict[str, Any]]


class IterativeEstimator(CallbackSupportMixin, Estimator):
    """An estimator with ``set_callbacks`` and, if it has ``verbose``, a progress bar."""

    def _iterate(
        self,
        solve: Callable[[Progress], Result],
        attributes: Attributes | None,
        X: Data,
        y: Data = None,
    ) -> Result:
        """Run ``solve(progress)``, once per fit.

        `attributes` turns a solution that the solver reports into fitted attributes, for
        callbacks that want a usable model. X and y are as the user passed them.
        """
        state = self.__dict__
        if state.get("verbose") or "_skl_callbacks" in state or "_parent_callback_ctx" in state:
            return _run_watched(self, solve, attributes, {"X": X, "y": y})
        return solve(Progress())


@with_callbacks
def _run_watched(
    estimator: IterativeEstimator,
    solve: Callable[[Progress], Result],
    attributes: Attributes | None,
    data: dict[str, Data],
) -> Result:
    with ExitStack() as cleanup:
        progress = _WatchedProgress(estimator, attributes, data)
        if getattr(estimator, "verbose", False):
            from tqdm.auto import tqdm

            progress.bar = cleanup.enter_context(tqdm(desc=type(estimator).__name__))
        progress.root.call_on_fit_task_begin(estimator=estimator, **data)
        result = solve(progress)
        progress.end(progress.root)
    return result


class _WatchedProgress(Progress):
    watched = True

    def __init__(
        self, estimator: IterativeEstimator, attributes: Attributes | None, data: dict[str, Data]
    ) -> None:
        super().__init__()
        self.estimator, self.attributes, self.data = estimator, attributes, data
        self.root = estimator._init_callback_context(max_subtasks=None)
        self.task: Any = None
        self.bar: Any = None
        self.solution: Callable[[], Any] | None = None

    def iterations(self, limit: int) -> Iterator[int]:
        if self.bar is not None:
            self.bar.total = self.bar.n + limit
        for iteration in range(1, limit + 1):
            self._begin()
            yield iteration

    def report(self, loss: float, solution: Callable[[], Any] | None = None) -> bool:
        super().report(loss)
        if self.bar is not None:
            self.bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
            self.bar.update()
        self._begin()
        self.solution = solution
        task, self.task = self.task, None
        return self.end(task)

    def end(self, task: Any) -> bool:
        return bool(
            task.call_on_fit_task_end(
                estimator=self.estimator, reconstruction_attributes=self._snapshot, **self.data
            )
        )

    def _begin(self) -> None:
        if self.task is None:
            self.task = self.root.subcontext(task_name="iteration")
            self.task.call_on_fit_task_begin(estimator=self.estimator, **self.data)

    def _snapshot(self) -> dict[str, Any] | None:
        if self.attributes is None or self.solution is None:
            return None
        return self.attributes(self.solution())
