// Runs every kernel on seeded inputs, and prints each output as a name, a tab and hexadecimal
// words.
//
// Compilers evaluate arguments in different orders, so no call here draws two of its arguments.
#pragma once

#include <string>
#include <vector>

#include "weights.h"

namespace headway {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

uint32_t draw(uint32_t bound);
Ints draw_ints(int64_t count, uint32_t bound);
Floats draw_floats(int64_t count, float scale = 1);  // In [-scale, scale], of mixed sizes.

void print(const std::string& name, const Floats& values);
void print(const std::string& name, const Ints& values);
void print(const std::string& name, const std::vector<Bf16>& values);
void print(const std::string& name, const std::vector<F16>& values);

template <class T>
T narrowed(float x) {
  T result;
  store(&result, splat(x), 1);
  return result;
}

// A name such as "embed format=1 depth=72". Its first word is the kernel.
std::string name(const char* kernel, std::initializer_list<std::pair<const char*, int64_t>> fields);

// A stack of random matrices. Their layout follows the vector width, so it is never printed:
// `pack` shows in whatever reads them.
class Stack {
 public:
  Stack(Pool& pool, int64_t count, int64_t columns, int64_t depth, bool gated, Format format,
        bool biased = false, bool rounds_inputs = false);
  Weights weights;

 private:
  Scratch memory_;
  Floats bias_;
};

void run_products(Pool& pool);
void run_attention(Pool& pool);
void run_delta(Pool& pool);
void run_moe(Pool& pool);
void run_rows(Pool& pool);

}  // namespace headway
