//! A parsed condition, reduced to the few forms that are evaluated.

use std::cmp::Ordering;

use arrow_schema::DataType;

use super::like::Pattern;

#[derive(Debug)]
pub(super) enum Condition {
    And(Vec<Condition>),
    Or(Vec<Condition>),
    Not(Box<Condition>),
    /// True if the left operand has this ordering to the right one.
    Compare(Operand, Ordering, Operand),
    /// True if the operand equals one of these literals, which are all of one kind.
    In(Operand, Literals),
    Like(Operand, Pattern),
    IsNull(Operand),
}

#[derive(Clone, Debug)]
pub(super) enum Operand {
    Column(String),
    /// Holds exactly one literal.
    Literal(Literals),
    /// With its text, for messages.
    Computed(Box<Computation>, String),
}

#[derive(Clone, Debug)]
pub(super) enum Computation {
    Arithmetic(Operand, Arithmetic, Operand),
    Call(Function, Operand),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Function {
    Length,
    Lower,
    Upper,
}

/// Literals as they were written. Each is parsed once the type of the other operand is known.
#[derive(Clone, Debug)]
pub(super) struct Literals {
    /// `Float64` for any number, `Utf8` or `Boolean`.
    pub kind: DataType,
    pub texts: Vec<String>,
}

impl Condition {
    pub fn negated_if(self, negated: bool) -> Self {
        if negated { Self::Not(Box::new(self)) } else { self }
    }
}
