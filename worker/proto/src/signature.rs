//! What a caller that lacks a worker's source needs to know of a function, and how two declarations are compared.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// Borrowed where the macros wrote it, so that a schema can be a constant and a call copies no text.
pub type Name = Cow<'static, str>;

/// A parameter that takes an argument by position.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parameter {
    pub name: Name,
    /// As Rust has declared it, without the paths of its names.
    pub type_name: Option<Name>,
    pub has_default: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionSignature {
    pub parameters: Cow<'static, [Parameter]>,
    /// Whether it may take other arguments than those, as `*args` and decorators allow.
    pub is_open: bool,
    /// The names of the arguments that are not cut.
    pub whole: Cow<'static, [Name]>,
    /// Of its result or its items, as [`Parameter::type_name`].
    pub result: Option<Name>,
    /// The option's word, or `custom`.
    pub dispatch: Name,
    pub collect: Name,
    /// The `dispatch` and `collect` that Python has declared, if either is custom.
    #[serde(with = "serde_bytes")]
    pub pickled_options: Option<Box<[u8]>>,
}

impl FunctionSignature {
    /// Of a function with no options, of which nothing else is known.
    pub const OPEN: Self = Self {
        parameters: Cow::Borrowed(&[]),
        is_open: true,
        whole: Cow::Borrowed(&[]),
        result: None,
        dispatch: Cow::Borrowed("all"),
        collect: Cow::Borrowed("none"),
        pickled_options: None,
    };

    /// Why a caller that declares this cannot call `real`, which is "there". Types count only where both say them.
    pub fn mismatch(&self, real: &Self) -> Option<String> {
        let (own_count, count) = (self.parameters.len(), real.parameters.len());
        let required = real.parameters.iter().filter(|parameter| !parameter.has_default).count();
        if !real.is_open && !(required..=count).contains(&own_count) {
            return Some(format!("it takes ({}) here, and ({}) there", self.names(), real.names()));
        }
        for (own, other) in self.parameters.iter().zip(&*real.parameters) {
            if !real.is_open && own.name.trim_start_matches('_') != other.name.trim_start_matches('_') {
                return Some(format!("it takes ({}) here, and ({}) there", self.names(), real.names()));
            }
            if let Some((here, there)) = differing(&own.type_name, &other.type_name) {
                return Some(format!("its argument `{}` is `{here}` here, and `{there}` there", own.name));
            }
        }
        let (here, there) = differing(&self.result, &real.result)?;
        Some(format!("it gives `{here}` here, and `{there}` there"))
    }

    fn names(&self) -> String {
        self.parameters.iter().map(|parameter| &*parameter.name).collect::<Vec<_>>().join(", ")
    }
}

fn differing<'a>(one: &'a Option<Name>, other: &'a Option<Name>) -> Option<(&'a str, &'a str)> {
    one.as_deref().zip(other.as_deref()).filter(|(one, other)| one != other)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each parameter as `name`, `name:Type` or `name=`.
    fn taking(parameters: &'static str) -> FunctionSignature {
        let parameter = |text: &'static str| Parameter {
            name: text.split([':', '=']).next().unwrap().into(),
            type_name: text.split_once(':').map(|(_, name)| name.into()),
            has_default: text.ends_with('='),
        };
        FunctionSignature {
            parameters: parameters.split_whitespace().map(parameter).collect(),
            is_open: false,
            ..FunctionSignature::OPEN
        }
    }

    #[test]
    fn a_caller_may_leave_out_defaults_and_must_agree_on_the_rest() {
        let mismatch = |own, real| taking(own).mismatch(&taking(real));
        assert_eq!(mismatch("_a:u8", "a b="), None);
        assert_eq!(mismatch("a:u8", "a b").unwrap(), "it takes (a) here, and (a, b) there");
        assert_eq!(mismatch("b a", "a b").unwrap(), "it takes (b, a) here, and (a, b) there");
        assert_eq!(mismatch("a:u8", "a:i8").unwrap(), "its argument `a` is `u8` here, and `i8` there");
        assert_eq!(taking("a b").mismatch(&FunctionSignature::OPEN), None);
        let giving = |name: &'static str| FunctionSignature { result: Some(name.into()), ..taking("") };
        assert_eq!(giving("f32").mismatch(&giving("f64")).unwrap(), "it gives `f32` here, and `f64` there");
    }
}
