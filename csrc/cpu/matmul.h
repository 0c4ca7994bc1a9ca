// Whole matrix multiplications, for the kernels that are made of several.
#pragma once
#include "vector.h"

// One of the strides is 1.
struct Matrix {
  Floats data;
  Index row_stride, column_stride;

  template <class T>
  const T* at(Index row, Index column) const {
    return data.as<T>() + row * row_stride + column * column_stride;
  }
};

// `out = left @ right + bias`, or `out += left @ right`. `out` is contiguous.
struct Matmul {
  Matrix left, right;
  Floats bias, out;
  Index rows, columns, depth, accumulate;
};

void matmul(const Matmul& p);
