import pytest

from ocl.report.page import drawing, legend_above, panels


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("name", ["a", "untrained, 0.75, independent", "x" * 38])
def test_a_legend_lies_whole_between_the_figures_edges_and_its_panels(columns, name):
    with drawing():
        figure, axes = panels(1, columns)
        legend_above(figure, [(f"{name} {number}", {"color": "black"}) for number in range(12)])
        figure.draw_without_rendering()
    (legend,) = figure.legends
    box, panel = legend.get_window_extent(), axes[0, 0].get_window_extent()
    assert len(legend.get_texts()) == 12
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1
    assert panel.y1 <= box.y0 < box.y1 <= figure.bbox.y1
    assert panel.height > 2.5 * figure.dpi
