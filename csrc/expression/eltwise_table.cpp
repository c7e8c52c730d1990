#include "expression/eltwise_table.h"

#include <ATen/ops/where.h>

namespace ne {
namespace {

using Group = EltwiseRow::Group;
using T = const at::Tensor&;
constexpr size_t kAny = EltwiseRow::kAnyNumber;

// clang-format off
const EltwiseRow kEltwiseOps[] = {
    {"sum", "add", Group::kArithmetic, kAny, Fold::kSum, [](T a, T b) { return a.add(b); }},
    {"mean", "", Group::kArithmetic, kAny, Fold::kSum, nullptr},
    {"prod", "mul", Group::kArithmetic, kAny, Fold::kProd, [](T a, T b) { return a.mul(b); }},
    {"max", "", Group::kArithmetic, kAny, Fold::kMax, [](T a, T b) { return a.maximum(b); }},
    {"min", "", Group::kArithmetic, kAny, Fold::kMin, [](T a, T b) { return a.minimum(b); }},
    {"sub", "", Group::kArithmetic, kAny, Fold::kSum, [](T a, T b) { return a.sub(b); }},
    {"div", "", Group::kArithmetic, kAny, Fold::kDiv, [](T a, T b) { return a.div(b); }},
    {"pow", "", Group::kArithmetic, 2, Fold::kPow, [](T a, T b) { return a.pow(b); }},
    {"mod", "", Group::kArithmetic, 2, Fold::kMod, [](T a, T b) { return a.remainder(b); }},
    {"fmod", "", Group::kArithmetic, 2, Fold::kFmod, [](T a, T b) { return a.fmod(b); }},
    {"prelu", "", Group::kArithmetic, 2, Fold::kPrelu, [](T a, T b) { return at::where(a.gt(0), a, a.mul(b)); }},
    {"equal", "", Group::kComparison, 2, Fold::kEqual, [](T a, T b) { return a.eq(b); }},
    {"not_equal", "", Group::kComparison, 2, Fold::kNotEqual, [](T a, T b) { return a.ne(b); }},
    {"greater", "", Group::kComparison, 2, Fold::kGreater, [](T a, T b) { return a.gt(b); }},
    {"greater_equal", "", Group::kComparison, 2, Fold::kGreaterEqual, [](T a, T b) { return a.ge(b); }},
    {"less", "", Group::kComparison, 2, Fold::kLess, [](T a, T b) { return a.lt(b); }},
    {"less_equal", "", Group::kComparison, 2, Fold::kLessEqual, [](T a, T b) { return a.le(b); }},
    {"and", "", Group::kLogical, 2, {}, [](T a, T b) { return a.logical_and(b); }},
    {"or", "", Group::kLogical, 2, {}, [](T a, T b) { return a.logical_or(b); }},
    {"xor", "", Group::kLogical, 2, {}, [](T a, T b) { return a.logical_xor(b); }},
    {"bitwise_and", "", Group::kBitwise, 2, {}, [](T a, T b) { return a.bitwise_and(b); }},
    {"bitwise_or", "", Group::kBitwise, 2, {}, [](T a, T b) { return a.bitwise_or(b); }},
    {"bitwise_xor", "", Group::kBitwise, 2, {}, [](T a, T b) { return a.bitwise_xor(b); }},
    {"shift_left", "", Group::kBitwise, 2, {}, [](T a, T b) { return a.bitwise_left_shift(b); }},
    {"shift_right", "", Group::kBitwise, 2, {}, [](T a, T b) { return a.bitwise_right_shift(b); }},
    {"where", "", Group::kWhere, 3, {}, nullptr},
};
// clang-format on

}  // namespace

const EltwiseRow& find_eltwise_op(std::string_view name) {
  return find_by_name(kEltwiseOps, name, "eltwise", "op");
}

BinaryOp aten_op_of(Fold fold) {
  const auto has_fold = [&](const EltwiseRow& row) { return row.fold == fold; };
  return std::find_if(std::begin(kEltwiseOps), std::end(kEltwiseOps), has_fold)->aten_op;
}

}  // namespace ne
