//! `#[derive(Split)]`, for a struct of columns.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    /// One value for each item.
    Column,
    /// Several values for each item.
    Rows,
    /// Copied to each part.
    Whole,
}

fn shape(field: &syn::Field) -> Result<Shape> {
    let mut shape = Shape::Column;
    for attr in
        field.attrs.iter().filter(|attr| attr.path().is_ident("whole") || attr.path().is_ident("split"))
    {
        if shape != Shape::Column {
            return Err(Error::new_spanned(
                attr,
                "a field is either `#[whole]` or `#[split(rows)]`; remove one",
            ));
        }
        shape = match &attr.meta {
            syn::Meta::Path(path) if path.is_ident("whole") => Shape::Whole,
            syn::Meta::List(list) if list.path.is_ident("split") && list.tokens.to_string() == "rows" => {
                Shape::Rows
            }
            _ => return Err(Error::new_spanned(attr, "expected `#[whole]` or `#[split(rows)]`")),
        };
    }
    Ok(shape)
}

pub fn derive(input: &DeriveInput) -> Result<TokenStream> {
    let name = &input.ident;
    let syn::Data::Struct(data) = &input.data else {
        return Err(Error::new(
            name.span(),
            "`Split` is derived for a struct of columns; implement it by hand here",
        ));
    };
    let shapes = data.fields.iter().map(shape).collect::<Result<Vec<_>>>()?;
    if !shapes.contains(&Shape::Column) {
        return Err(Error::new(
            name.span(),
            "no field tells the number of items; add one with a value for each item",
        ));
    }

    let members: Vec<_> = data.fields.members().collect();
    let locals: Vec<_> = (0..members.len()).map(|index| format_ident!("__field_{index}")).collect();
    let mut generics = input.generics.clone();
    let (mut fields, mut tallies) = (Vec::new(), Vec::new());
    for ((field, member), shape) in data.fields.iter().zip(&members).zip(&shapes) {
        let (ty, label) = (&field.ty, quote!(#member).to_string());
        let (maker, bound) = match shape {
            Shape::Column => (quote!(column), quote!(::rankwise::Split)),
            Shape::Rows => (quote!(rows), quote!(::rankwise::Split)),
            Shape::Whole => (quote!(whole), quote!(::core::clone::Clone)),
        };
        if !input.generics.params.is_empty() {
            generics.make_where_clause().predicates.push(syn::parse_quote!(#ty: #bound));
        }
        fields.push(quote_spanned!(ty.span()=> ::rankwise::__private::Field::#maker::<#ty>(#label)));
        tallies.push(quote!(&self.#member));
    }
    let (impl_generics, type_generics, bounds) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics ::rankwise::Split for #name #type_generics #bounds {
            fn item_count(&self) -> ::core::result::Result<::core::option::Option<usize>, ::rankwise::SplitError> {
                ::rankwise::__private::common_count([#(#fields.measure(#tallies)?),*])
            }

            fn cut(self, __sizes: &[usize]) -> ::core::result::Result<::std::vec::Vec<Self>, ::rankwise::SplitError> {
                #(let mut #locals = #fields.cut(self.#members, __sizes)?;)*
                ::core::result::Result::Ok(::core::iter::Iterator::collect(::core::iter::from_fn(|| {
                    ::core::option::Option::Some(Self { #(#members: ::core::iter::Iterator::next(&mut #locals)?),* })
                })))
            }

            fn join(__parts: ::std::vec::Vec<Self>) -> ::core::result::Result<Self, ::rankwise::SplitError> {
                #(let mut #locals = ::std::vec::Vec::new();)*
                for __part in __parts {
                    #(#locals.push(__part.#members);)*
                }
                ::core::result::Result::Ok(Self { #(#members: #fields.join(#locals)?),* })
            }

            fn __copy_part(&self, __items: ::core::ops::Range<usize>) -> ::core::option::Option<Self> {
                let __count = ::core::option::Option::unwrap_or(::core::result::Result::ok(::rankwise::Split::item_count(self))?, 0);
                ::core::option::Option::Some(Self {
                    #(#members: #fields.copy_part(#tallies, ::core::clone::Clone::clone(&__items), __count)?),*
                })
            }

            fn __has_whole_field(&self) -> bool {
                #(#fields.has_whole(#tallies))||*
            }
        }
    })
}
