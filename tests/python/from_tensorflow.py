"""fusegrad.Op from TensorFlow on the CPU. `scripts/test-python --tensorflow` runs this."""

import sys
import unittest

import numpy
import tensorflow as tf

import add2_library

sys.path.append(str(add2_library.EXAMPLES))
import add2 as example  # noqa: E402


class FromTensorFlow(unittest.TestCase):
    def setUp(self) -> None:
        self.add2 = example.tensorflow_add2(example.load(add2_library.build("cpu")))

    def test_the_example_trains(self) -> None:
        output = add2_library.run_example("tensorflow", add2_library.build("cpu"))
        self.assertEqual(output, "tensorflow: w = 3.0000, b = -1.0000\n")

    def test_values_and_gradients(self) -> None:
        for shape in [], [5], [2, 3, 4, 5], [3, 1], [0, 3]:
            with self.subTest(shape=shape):
                a, b = (tf.random.normal(shape, dtype=tf.float64) for _ in range(2))
                numpy.testing.assert_array_equal(self.add2(a, b), a + b)
                ours, numerical = tf.test.compute_gradient(lambda a, b: self.add2(a * a, b) * b, [a, b])
                numpy.testing.assert_allclose(ours, numerical, atol=1e-5)

    def test_inside_a_graph(self) -> None:
        @tf.function
        def gradient(x: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.py_function(self.add2, [x * x, x], x.dtype)
            return tape.gradient(y, x)

        numpy.testing.assert_array_equal(gradient(tf.constant([1.0, 2.0])), [3, 5])

    def test_errors(self) -> None:
        self.assertRaisesRegex(RuntimeError, "add2", self.add2, tf.ones([2]), tf.ones([3]))
        numpy.testing.assert_array_equal(self.add2(tf.ones([2]), tf.ones([2])), [2, 2])
