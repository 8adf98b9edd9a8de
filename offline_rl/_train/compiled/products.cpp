// left [K, M, I] @ right [K, I, N] in float32, for factors that fit in the cache and have any strides.
// Every number is summed in the order of I, whatever the count of THREADS.
#include <cstdint>
#include <cstring>

// From torch's stable C interface, whose header takes seconds to compile.
extern "C" {
using AtenTensorHandle = struct AtenTensorOpaque*;
int32_t aoti_torch_get_data_ptr(AtenTensorHandle, void**);
int32_t aoti_torch_get_sizes(AtenTensorHandle, int64_t**);
int32_t aoti_torch_get_strides(AtenTensorHandle, int64_t**);
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_empty_strided(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, AtenTensorHandle*);
}

namespace {

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

constexpr int LANES = 16;
// A tile of 24 vectors stays in AVX-512's 32 registers, and a panel of 32 KiB in the first cache.
constexpr int TILE_VECTORS = 24;
constexpr int PANEL_VECTORS = 4;
constexpr int PANEL_COLUMNS = PANEL_VECTORS * LANES;
constexpr int PANEL_DEPTH = 128;
using Vector = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Matrix {
  float* data;
  int64_t rows, columns, row_stride, column_stride;

  float& at(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }

  Matrix part(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const {
    return {&at(row, column), least(rows - row, most_rows), least(columns - column, most_columns), row_stride, column_stride};
  }
};

// Copies a part of the right factor into whole vectors, with zeros after its last column.
template <int WIDTH>
void pack(const Matrix right, float (*panel)[WIDTH]) {
  if (right.columns < WIDTH) std::memset(panel, 0, right.rows * sizeof *panel);
  if (right.columns == WIDTH && right.column_stride == 1) {
    for (int i = 0; i < right.rows; i++) std::memcpy(panel[i], &right.at(i, 0), sizeof *panel);
    return;
  }
  for (int first = 0; first < right.columns; first += LANES) {
    const int last = least(first + LANES, right.columns);
    for (int i = 0; i < right.rows; i++)
      for (int column = first; column < last; column++) panel[i][column] = right.at(i, column);
  }
}

// Fills the rows of `out` from `row` on, ROWS at a time, and what is left over in smaller tiles.
template <int ROWS, int VECTORS>
void multiply_tiles(const Matrix left, const Vector* panel, const Matrix out, bool adds, int64_t row) {
  for (; row + ROWS <= out.rows; row += ROWS) {
    Vector sums[ROWS][VECTORS] = {};
    for (int i = 0; i < left.columns; i++)
#pragma GCC unroll 24
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) sums[r][v] += left.at(row + r, i) * panel[i * VECTORS + v];
#pragma GCC unroll 24
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) {
        float* place = out.data + (row + r) * out.row_stride + v * LANES;
        const int lanes = out.columns - v * LANES;
        const Vector sum = sums[r][v];
        if (lanes >= LANES) *(Vector*)place = adds ? *(Vector*)place + sum : sum;
        else for (int lane = 0; lane < lanes; lane++) place[lane] = adds ? place[lane] + sum[lane] : sum[lane];
      }
  }
  if constexpr (ROWS > 1) multiply_tiles<ROWS / 2, VECTORS>(left, panel, out, adds, row);
}

// `right` and `out` have at most VECTORS vectors in a row.
template <int VECTORS = PANEL_VECTORS>
void multiply(const Matrix left, const Matrix right, const Matrix out) {
  if constexpr (VECTORS > 1)
    if (out.columns <= (VECTORS - 1) * LANES) return multiply<VECTORS - 1>(left, right, out);
  alignas(64) float panel[PANEL_DEPTH][VECTORS * LANES];
  for (int64_t i = 0; i < left.columns; i += PANEL_DEPTH) {
    pack(right.part(i, 0, PANEL_DEPTH, right.columns), panel);
    const Matrix part = left.part(0, i, left.rows, PANEL_DEPTH);
    multiply_tiles<least(TILE_VECTORS / VECTORS, 8), VECTORS>(part, (Vector*)panel, out, i > 0, 0);
  }
}

struct Batch {
  float* data;
  int64_t *sizes, *strides;

  explicit Batch(AtenTensorHandle tensor) {
    aoti_torch_get_data_ptr(tensor, (void**)&data);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
  }

  Matrix operator[](int64_t k) const { return {data + k * strides[0], sizes[1], sizes[2], strides[1], strides[2]}; }
};

}  // namespace

// Returns 0 if it succeeds.
extern "C" int32_t aoti_torch_cpu_product(AtenTensorHandle first, AtenTensorHandle second, AtenTensorHandle* result) {
  const Batch left(first), right(second);
  const int64_t members = left.sizes[0], rows = left.sizes[1], depth = left.sizes[2], columns = right.sizes[2];
  const int64_t sizes[] = {members, rows, columns}, strides[] = {rows * columns, columns, 1};
  if (aoti_torch_empty_strided(3, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result))
    return 1;
  const Batch out(*result);
  const int64_t share = (rows + THREADS - 1) / THREADS;
#if THREADS > 1
#pragma omp parallel for collapse(3) num_threads(THREADS)
#endif
  for (int64_t k = 0; k < members; k++)
    for (int64_t row = 0; row < rows; row += share)
      for (int64_t column = 0; column < columns; column += PANEL_COLUMNS)
        multiply(left[k].part(row, 0, share, depth), right[k].part(0, column, depth, PANEL_COLUMNS),
                 out[k].part(row, column, share, PANEL_COLUMNS));
  return 0;
}
