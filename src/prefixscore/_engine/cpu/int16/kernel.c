// A float32 linear layer whose products are in int16. Each row of the input and of the weights is
// scaled and rounded to integers, and their products are summed exactly. The few steps in floating
// point have a fixed order, so every instruction set and thread count gives the same bits.
//
// LANES is the number of int32 in a vector, 8 or 16. VNNI is defined where the CPU has it.

#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A tile of the output is summed in registers. With AVX2, 12 sums leave just the 4 that it needs.
#define TILE_ROWS (LANES == 16 ? 8 : 6)
#define TILE_COLUMNS (2 * LANES)
#define BLOCK_BYTES (192 << 10)  // of rounded input, which stays in L2 while the weights go by

#define INLINE static inline __attribute__((always_inline))
#define ALL _mm256_set1_ps
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)

typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Pair;  // two neighbours in a row, as int16

// The weights of one tile's columns, in the order in which they are read.
typedef struct {
    float unit[TILE_COLUMNS], bias[TILE_COLUMNS];
    Pair pairs[][TILE_COLUMNS];
} Panel;

#if !defined VNNI
#define STEP "vpmaddwd %2, %4, %3; vpmaddwd %2, %5, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
#elif LANES == 16
#define STEP "vpdpwssd %2, %4, %0; vpdpwssd %2, %5, %1"
#else
#define STEP "%{vex%} vpdpwssd %2, %4, %0; %{vex%} vpdpwssd %2, %5, %1"
#endif

// Adds the dot product of two pairs to each lane of both sums. GCC spills them under intrinsics.
INLINE void multiply_add(Ints sums[2], Ints input, const Ints weights[2]) {
    Ints spare;
    __asm__(STEP : "+&v"(sums[0]), "+&v"(sums[1]), "+&v"(input), "=&v"(spare)
                 : "v"(weights[0]), "v"(weights[1]));
}

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long parts(long total, long each) { return (total + each - 1) / each; }
INLINE long panel_bytes(long width) { return sizeof(Panel) + parts(width, 2) * 2 * sizeof(Ints); }
// In pairs. The extra vector keeps rows out of each other's cache sets.
INLINE long stride_for(long width) { return 8 * parts(width, 16) + 8; }

// x / (1 + e^-x). That power is 2^whole, set as a float's exponent, times a series for the rest.
INLINE __m256 silu(__m256 x) {
    static const float series[] = {
        1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1,
    };
    __m256 power = _mm256_min_ps(_mm256_max_ps(x * -1.44269504f, ALL(-64)), ALL(128));
    __m256 whole = _mm256_round_ps(power, _MM_FROUND_TO_NEAREST_INT), rest = ALL(series[0]);
    EACH(i, 6) rest = _mm256_fmadd_ps(rest, power - whole, ALL(series[i + 1]));
    __m256i exponent = _mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127), 23);
    return x / _mm256_fmadd_ps(rest, (__m256)exponent, ALL(1));
}

// Rounds `row * silu(gate) * factors` to int16. Gives those integers' unit, or NaN if any of the
// values is not finite.
static float round_row(const float *row, const float *gate, const float *factors, long width,
                       Pair *rounded) {
    float values[width + 16];
    memset(values + width, 0, 16 * sizeof(float));
#pragma omp simd
    for (long at = 0; at < width; at++) values[at] = row[at] * factors[at];
    for (long at = 0; gate && at < width; at += 8) {
        __m256 some = {0};
        if (at + 8 <= width) some = _mm256_loadu_ps(gate + at);
        else EACH(i, 8) some[i] = at + i < width ? gate[at + i] : 0;
        _mm256_storeu_ps(values + at, _mm256_loadu_ps(values + at) * silu(some));
    }

    __m256d squares[4] = {0};  // in double, so that no finite row overflows
    __m256 peaks[2] = {0};
    for (long at = 0; at < width; at += 16) {
        EACH(i, 4) {
            __m256d some = _mm256_cvtps_pd(_mm_loadu_ps(values + at + 4 * i));
            squares[i] = _mm256_fmadd_pd(some, some, squares[i]);
        }
        EACH(i, 2) {
            __m256 some = _mm256_loadu_ps(values + at + 8 * i);
            peaks[i] = _mm256_max_ps(peaks[i], _mm256_andnot_ps(ALL(-0.0f), some));
        }
    }
    __m256d sums = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    __m256 highest = _mm256_max_ps(peaks[0], peaks[1]);
    double norm = __builtin_sqrt((sums[0] + sums[1]) + (sums[2] + sums[3])), peak = 0;
    EACH(i, 8) peak = highest[i] > peak ? highest[i] : peak;

    // Rounding lengthens a row by at most half the root of its width. So no row ends up longer than
    // 46,340, the root of 2^31, and by Cauchy-Schwarz no sum of products overflows int32.
    double by_norm = (46339 - __builtin_sqrt(width) / 2) / norm, by_peak = 32767 / peak;
    double most = by_norm < by_peak ? by_norm : by_peak;
    float scale = most < 0x1p126 ? most : 0x1p126;
    for (long at = 0; at < width; at += 16) {
        __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at) * scale);
        __m256i high = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at + 8) * scale);
        __m256i both = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xD8);
        _mm256_storeu_si256((__m256i *)(rounded + at / 2), both);
    }
    return __builtin_isfinite(norm) ? 1 / scale : __builtin_nanf("");
}

typedef struct {
    const Pair *input;
    const float *units;  // of the input's rows
    const Panel *panel;
    float *output;
    long pairs, input_stride, output_stride, columns;
    const char *ahead;  // this tile's share of the next panel, which it fetches from memory
    long ahead_step;
} Tile;

INLINE void multiply_rows(const Tile *tile, const int rows) {
    const Panel *panel = tile->panel;
    const char *ahead = tile->ahead;
    Ints sums[TILE_ROWS][2];
    EACH(row, rows) {
        sums[row][0] = sums[row][1] = (Ints){0};
        __builtin_prefetch(tile->output + row * tile->output_stride, 1);
    }
    for (long pair = 0; pair < tile->pairs; pair++, ahead += tile->ahead_step) {
        const Ints *both = (const Ints *)panel->pairs[pair], weights[2] = {both[0], both[1]};
        __builtin_prefetch(ahead, 0, 2);
        EACH(row, rows) {
            Ints input = (Ints){0} + tile->input[row * tile->input_stride + pair];
            multiply_add(sums[row], input, weights);
        }
    }
    const Floats *unit = (const Floats *)panel->unit, *bias = (const Floats *)panel->bias;
    EACH(row, rows) {
        Floats values[2];
        EACH(half, 2) {
            Floats sum = __builtin_convertvector(sums[row][half], Floats);
            values[half] = sum * unit[half] * tile->units[row] + bias[half];
        }
        float *output = tile->output + row * tile->output_stride;
        if (tile->columns < TILE_COLUMNS) memcpy(output, values, tile->columns * sizeof(float));
        else EACH(half, 2) ((Floats *)output)[half] = values[half];
    }
}

// Each height gets code of its own, in which the sums are registers.
static __attribute__((noinline)) void multiply(const Tile *tile, int rows) {
    EACH(i, TILE_ROWS) if (rows == i + 1) multiply_rows(tile, i + 1);
}

long packed_bytes(long columns, long width) {
    return parts(columns, TILE_COLUMNS) * panel_bytes(width);
}

// `weight` is [columns, width]. `packed` is zeroed, and aligned to 64 bytes.
void pack(const float *weight, const float *factors, const float *bias, char *packed, long columns,
          long width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (long column = 0; column < columns; column++) {
        Panel *panel = (Panel *)(packed + column / TILE_COLUMNS * panel_bytes(width));
        int own = column % TILE_COLUMNS;
        Pair rounded[stride_for(width)];
        panel->unit[own] = round_row(weight + column * width, NULL, factors, width, rounded);
        panel->bias[own] = bias[column];
        for (long pair = 0; pair < parts(width, 2); pair++) panel->pairs[pair][own] = rounded[pair];
    }
}

// `input` is [rows, width], and `output` is [rows, columns]. Unless `gate` is null, the input is
// first multiplied by its SiLU. This gives 0 if memory runs out.
int product(const float *input, const float *gate, const float *factors, const char *packed,
            float *output, long rows, long columns, long width, int threads) {
    if (!rows) return 1;
    long stride = stride_for(width), bytes = panel_bytes(width);
    long blocks = parts(rows, BLOCK_BYTES / (stride * sizeof(Pair)) + 4 * TILE_ROWS);
    long block = parts(rows, blocks * TILE_ROWS) * TILE_ROWS;
    Pair *rounded = malloc(block * (stride * sizeof(Pair) + sizeof(float)));
    if (!rounded) return 0;
    float *units = (float *)(rounded + block * stride);

#pragma omp parallel num_threads(threads)
    for (long first = 0; first < rows; first += block) {
        long count = least(block, rows - first), tiles = parts(count, TILE_ROWS);
#pragma omp for
        for (long row = 0; row < count; row++) {
            long at = (first + row) * width;
            const float *own_gate = gate ? gate + at : NULL;
            units[row] = round_row(input + at, own_gate, factors, width, rounded + row * stride);
        }
#pragma omp for
        for (long column = 0; column < columns; column += TILE_COLUMNS) {
            const char *panel = packed + column / TILE_COLUMNS * bytes;
            Tile tile = {
                .panel = (const Panel *)panel,
                .pairs = parts(width, 2),
                .input_stride = stride,
                .output_stride = columns,
                .columns = least(TILE_COLUMNS, columns - column),
                .ahead = panel + bytes,
                .ahead_step = parts(2 * sizeof(Ints), tiles),
            };
            for (long row = 0, left = tiles; left; left--) {
                int height = parts(count - row, left);  // even, since a low tile is slow
                tile.input = rounded + row * stride;
                tile.units = units + row;
                tile.output = output + (first + row) * columns + column;
                multiply(&tile, height);
                tile.ahead += tile.ahead_step * tile.pairs;
                row += height;
            }
        }
    }
    free(rounded);
    return 1;
}
