//! Parses a condition with `sqlparser`, and refuses the SQL that a filter does not support.

use std::cmp::Ordering::{Equal, Greater, Less};
use std::fmt::Display;

use arrow_schema::DataType::{self, Boolean, Float64, Utf8};
use sqlparser::ast::{BinaryOperator, Expr, FunctionArg, FunctionArgExpr, UnaryOperator, Value};
use sqlparser::dialect::Dialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Tokenizer};

use super::FilterError;
use super::condition::{Arithmetic, Computation, Condition, Function, Literals, Operand};
use super::like::Pattern;

/// The most operators in a condition. Each can add a level to the syntax tree, which is walked
/// recursively.
const OPERATOR_LIMIT: usize = 500;

/// Every other word is a column's name, even if SQL reserves it, like `user` or `interval`.
const KEYWORDS: [Keyword; 12] = {
    use Keyword::*;
    [AND, BETWEEN, ESCAPE, FALSE, ILIKE, IN, IS, LIKE, NOT, NULL, OR, TRUE]
};

#[derive(Debug)]
struct FilterDialect;

impl Dialect for FilterDialect {
    fn is_identifier_start(&self, character: char) -> bool {
        character.is_alphabetic() || character == '_'
    }

    fn is_identifier_part(&self, character: char) -> bool {
        character.is_alphanumeric() || character == '_'
    }

    fn is_delimited_identifier_start(&self, character: char) -> bool {
        matches!(character, '"' | '`')
    }
}

/// Returns the condition, the columns that it names, and its normalised text.
pub(super) fn parse(text: &str) -> Result<(Condition, Vec<String>, String), FilterError> {
    let tokens = tokenize(text)?;
    let normalised: Vec<_> = tokens.iter().map(normalised).collect();
    let mut parser = Parser::new(&FilterDialect).with_tokens(tokens);
    let tree = parser.parse_expr().map_err(|error| match error {
        ParserError::ParserError(problem) | ParserError::TokenizerError(problem) => {
            malformed(problem.replace("EOF", "the end"))
        }
        ParserError::RecursionLimitExceeded => malformed("It is nested too deeply"),
    })?;
    let rest = parser.peek_token().token;
    if rest != Token::EOF {
        return Err(malformed(format!("Expected AND, OR or the end, found: {rest}")));
    }
    let mut reducer = Reducer::default();
    Ok((reducer.condition(&tree)?, reducer.columns, normalised.join(" ")))
}

fn tokenize(text: &str) -> Result<Vec<Token>, FilterError> {
    let tokens = Tokenizer::new(&FilterDialect, text).tokenize();
    let mut tokens = tokens.map_err(|error| malformed(error.message))?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    // People who know pandas write `==`.
    tokens.dedup_by(|next, one| (&*one, &*next) == (&Token::Eq, &Token::Eq));
    let mut operators = 0;
    for token in &mut tokens {
        match token {
            Token::Word(word) if !KEYWORDS.contains(&word.keyword) => {
                word.keyword = Keyword::NoKeyword
            }
            Token::Number(..) | Token::SingleQuotedString(_) | Token::Comma => {}
            _ => operators += 1,
        }
    }
    if operators > OPERATOR_LIMIT {
        return Err(FilterError(format!(
            "the condition has over {OPERATOR_LIMIT} operators; list many values with IN (...)"
        )));
    }
    Ok(tokens)
}

fn normalised(token: &Token) -> String {
    match token {
        Token::Word(word) if word.keyword != Keyword::NoKeyword => word.value.to_uppercase(),
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        Token::SingleQuotedString(text) => format!("'{}'", text.replace('\'', "''")),
        other => other.to_string(),
    }
}

fn malformed(problem: impl Display) -> FilterError {
    FilterError(format!(
        "cannot read the condition. {problem}. Write it as in SQL, such as \
         lang = 'en' AND \"image width\" >= 256"
    ))
}

fn unsupported(expression: &Expr) -> FilterError {
    let part = match expression {
        Expr::BinaryOp { op, .. } => format!("the operator {op}"),
        other => format!("{:.80}", other.to_string()),
    };
    FilterError(format!(
        "the condition cannot use {part} there. It can compare columns and values, and use IN, \
         BETWEEN, LIKE, IS NULL, AND, OR, NOT, + - * / %, length(), lower() and upper(). Put a \
         column's name in double quotes if it has signs such as - or ."
    ))
}

/// Turns a syntax tree into a [`Condition`], and collects the names of its columns.
#[derive(Default)]
struct Reducer {
    columns: Vec<String>,
}

impl Reducer {
    fn condition(&mut self, expression: &Expr) -> Result<Condition, FilterError> {
        Ok(match expression {
            Expr::Nested(inner) => self.condition(inner)?,
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => {
                self.condition(expr)?.negated_if(true)
            }
            Expr::BinaryOp { op: op @ BinaryOperator::And, .. } => {
                Condition::And(self.chain(expression, op)?)
            }
            Expr::BinaryOp { op: op @ BinaryOperator::Or, .. } => {
                Condition::Or(self.chain(expression, op)?)
            }
            Expr::BinaryOp { left, op, right } => {
                let (ordering, negated) = match op {
                    BinaryOperator::Eq => (Equal, false),
                    BinaryOperator::NotEq => (Equal, true),
                    BinaryOperator::Lt => (Less, false),
                    BinaryOperator::GtEq => (Less, true),
                    BinaryOperator::Gt => (Greater, false),
                    BinaryOperator::LtEq => (Greater, true),
                    _ => return Err(unsupported(expression)),
                };
                Condition::Compare(self.operand(left)?, ordering, self.operand(right)?)
                    .negated_if(negated)
            }
            Expr::Between { expr, negated, low, high } => {
                let below = Condition::Compare(self.operand(expr)?, Less, self.operand(low)?);
                let above = Condition::Compare(self.operand(expr)?, Greater, self.operand(high)?);
                Condition::Or(vec![below, above]).negated_if(!negated)
            }
            Expr::InList { expr, list, negated } => self.one_of(expr, list)?.negated_if(*negated),
            Expr::Like { negated, expr, pattern, escape_char }
            | Expr::ILike { negated, expr, pattern, escape_char } => {
                let Expr::Value(Value::SingleQuotedString(pattern)) = &**pattern else {
                    return Err(malformed("LIKE needs a pattern in single quotes"));
                };
                let ignores_case = matches!(expression, Expr::ILike { .. });
                let pattern =
                    Pattern::new(pattern, *escape_char, ignores_case).map_err(malformed)?;
                Condition::Like(self.operand(expr)?, pattern).negated_if(*negated)
            }
            Expr::IsNull(inner) | Expr::IsNotNull(inner) => Condition::IsNull(self.operand(inner)?)
                .negated_if(matches!(expression, Expr::IsNotNull(_))),
            Expr::Identifier(_) | Expr::Value(Value::Boolean(_)) => {
                Condition::Compare(self.operand(expression)?, Equal, literal(Boolean, true))
            }
            other => return Err(unsupported(other)),
        })
    }

    /// The parts of `a AND b AND c`, or of the same with OR, from left to right.
    fn chain(
        &mut self,
        mut rest: &Expr,
        link: &BinaryOperator,
    ) -> Result<Vec<Condition>, FilterError> {
        let mut parts = Vec::new();
        while let Expr::BinaryOp { left, op, right } = rest
            && op == link
        {
            parts.push(&**right);
            rest = left;
        }
        parts.into_iter().chain([rest]).rev().map(|part| self.condition(part)).collect()
    }

    /// Groups the literals of an `IN` list by kind, so that each group can be searched at once.
    fn one_of(&mut self, value: &Expr, list: &[Expr]) -> Result<Condition, FilterError> {
        let value = self.operand(value)?;
        let (mut groups, mut parts) = (Vec::<Literals>::new(), Vec::new());
        for item in list {
            match self.operand(item)? {
                Operand::Literal(one) => match groups.iter_mut().find(|it| it.kind == one.kind) {
                    Some(group) => group.texts.extend(one.texts),
                    None => groups.push(one),
                },
                column => parts.push(Condition::Compare(value.clone(), Equal, column)),
            }
        }
        parts.extend(groups.into_iter().map(|group| Condition::In(value.clone(), group)));
        Ok(Condition::Or(parts))
    }

    fn operand(&mut self, expression: &Expr) -> Result<Operand, FilterError> {
        let computed =
            |it| Operand::Computed(Box::new(it), format!("{:.80}", expression.to_string()));
        Ok(match expression {
            Expr::Nested(inner) => self.operand(inner)?,
            Expr::Identifier(name) => {
                if !self.columns.contains(&name.value) {
                    self.columns.push(name.value.clone());
                }
                Operand::Column(name.value.clone())
            }
            Expr::Value(Value::Number(digits, _)) => literal(Float64, digits),
            Expr::UnaryOp { op: sign @ (UnaryOperator::Minus | UnaryOperator::Plus), expr }
                if let Expr::Value(Value::Number(digits, _)) = &**expr =>
            {
                literal(Float64, format!("{sign}{digits}"))
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => {
                let zero = literal(Float64, 0);
                computed(Computation::Arithmetic(zero, Arithmetic::Subtract, self.operand(expr)?))
            }
            Expr::BinaryOp { left, op, right } if let Some(op) = arithmetic(op) => {
                computed(Computation::Arithmetic(self.operand(left)?, op, self.operand(right)?))
            }
            Expr::Function(call)
                if let [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] = &call.args[..]
                    && let Some(function) = function(&call.name.to_string()) =>
            {
                computed(Computation::Call(function, self.operand(argument)?))
            }
            Expr::Value(Value::SingleQuotedString(text)) => literal(Utf8, text),
            Expr::Value(Value::Boolean(value)) => literal(Boolean, value),
            Expr::Value(Value::Null) => {
                let problem = "a comparison with NULL is never true; use IS NULL or IS NOT NULL";
                return Err(FilterError(problem.to_owned()));
            }
            other => return Err(unsupported(other)),
        })
    }
}

fn arithmetic(operator: &BinaryOperator) -> Option<Arithmetic> {
    Some(match operator {
        BinaryOperator::Plus => Arithmetic::Add,
        BinaryOperator::Minus => Arithmetic::Subtract,
        BinaryOperator::Multiply => Arithmetic::Multiply,
        BinaryOperator::Divide => Arithmetic::Divide,
        BinaryOperator::Modulo => Arithmetic::Remainder,
        _ => return None,
    })
}

fn function(name: &str) -> Option<Function> {
    let all =
        [("length", Function::Length), ("lower", Function::Lower), ("upper", Function::Upper)];
    all.into_iter().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1)
}

pub(super) fn literal(kind: DataType, text: impl ToString) -> Operand {
    Operand::Literal(Literals { kind, texts: vec![text.to_string()] })
}
