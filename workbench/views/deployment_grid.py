"""The matrix of deployments, laid out as cards against parallel sizes."""

from workbench.engines import title_of
from workbench.result import MatrixCell


class DeploymentGrid:
    def __init__(self, cells: list[MatrixCell]) -> None:
        several = len({(cell.engine, cell.version) for cell in cells}) > 1
        engines = [f"{title_of(cell.engine)} {cell.version}, " if several else "" for cell in cells]
        self.places = [(engine + cell.gpu.upper(), cell.parallel) for engine, cell in zip(engines, cells, strict=True)]
        self.columns = list(dict.fromkeys(column for _, column in self.places))
        numbers = {place: number for number, place in enumerate(self.places)}
        # Each line has the numbers of its cells, and None where a size was not tried.
        self.lines = {line: [numbers.get((line, column)) for column in self.columns] for line, _ in self.places}
