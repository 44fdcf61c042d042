"""Rule out a choice of bins by what earlier searches have shown, since each new search is slow.

Give each request a price, and find the dearest load that each kind of bin can hold. Any packing's bins,
counted at those values, and the requests that it leaves out must then be worth as much as all requests.
That is a Benders cut: it holds in every branch, not only in the one where it was found.
"""

import math
from collections.abc import Sequence

import highspy
import numpy as np


class Cuts:
    """A small linear program over the totals alone: the bins of each kind, then the requests left out."""

    def __init__(self, costs: Sequence[float], counts: Sequence[int]) -> None:
        self._counts = counts
        self._columns = np.arange(len(costs), dtype=np.int32)
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._highs.setOptionValue("presolve", "off")
        self._highs.addVars(len(costs), np.zeros(len(costs)), np.zeros(len(costs)))
        self._highs.changeColsCost(len(costs), self._columns, np.array(costs))

    def add(self, dearest_loads: Sequence[float], prices: Sequence[float]) -> None:
        if (worth := float(np.dot(prices, self._counts))) > 0:
            values = np.array([*dearest_loads, *prices]) / worth
            self._highs.addRow(1 - 1e-7, highspy.kHighsInf, len(values), self._columns, values)

    def least_cost(self, least: Sequence[int], most: Sequence[int]) -> float:
        """Of totals within these bounds."""
        self._highs.changeColsBounds(len(most), self._columns, np.array(least, float), np.array(most, float))
        self._highs.run()
        status = self._highs.getModelStatus()
        if status == highspy.HighsModelStatus.kOptimal:
            return self._highs.getObjectiveValue()
        return math.inf if status == highspy.HighsModelStatus.kInfeasible else 0.0
