"""Tests are written in outputs, and the package's inner parts take rows."""

from fdcomm.rows import merge, output_of, row_of


def merged(outputs):
    return output_of(merge([row_of(output) for output in outputs]), outputs[0].request_id)


def step_of(outputs):
    return [(output.request_id, row_of(output)) for output in outputs]
