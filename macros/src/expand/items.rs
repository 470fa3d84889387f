//! Puts the glue of a worker or a free function together.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::{Ident, LitStr};

use super::tokens::local;
use super::{calling, python, schema, serving};
use crate::model::{Function, Implementation, Signature, Worker};

fn parameters(signature: &Signature) -> TokenStream {
    let names = signature.arguments.iter().map(|argument| &argument.name);
    let types = signature.arguments.iter().map(|argument| &argument.ty);
    quote!(#(#names: #types),*)
}

/// The user's documentation, or `fallback` if there is none.
fn docs(signature: &Signature, fallback: &str) -> TokenStream {
    let docs = &signature.docs;
    if docs.is_empty() { quote!(#[doc = #fallback]) } else { quote!(#(#docs)*) }
}

/// An inherent constant, which hides the default that the impl block's glue would otherwise find.
pub fn type_roles(name: &Ident, roles: &[LitStr]) -> TokenStream {
    if roles.is_empty() {
        return TokenStream::new();
    }
    quote! {
        impl #name {
            #[doc(hidden)]
            pub const __RANKWISE_ROLES: &'static [&'static str] = &[#(#roles),*];
        }
    }
}

/// The roles, and the checks that must wait for the compiler because the struct is out of this macro's sight.
fn roles(worker: &Worker) -> (TokenStream, TokenStream) {
    let roles = &worker.roles;
    let of_struct = match &worker.implementation {
        Implementation::Rust(ty) => quote!(<#ty>::__RANKWISE_ROLES),
        Implementation::Python(_) => quote!(::rankwise::__private::NO_ROLES),
    };
    if let Some(first) = roles.first() {
        let check = quote_spanned! {first.span()=>
            const _: () = ::core::assert!(
                #of_struct.is_empty(),
                "`group` is given on the struct too; keep one of the two",
            );
        };
        return (quote!(&[#(#roles),*]), check);
    }
    let roles = quote!(::rankwise::__private::roles_or_default(#of_struct));
    let checks = worker.functions.iter().filter_map(|function| function.options.group.as_ref()).map(|role| {
        quote_spanned! {role.span()=>
            const _: () = ::core::assert!(
                ::rankwise::__private::has_role(#roles, #role),
                "the worker has no such role; add it to `#[worker(group = […])]`",
            );
        }
    });
    let checks = quote!(#(#checks)*);
    (roles, checks)
}

/// What lets a handle be an argument or a result, and be attached to.
fn handle_traits(handle: &Ident) -> TokenStream {
    let (private, group, serde) = (quote!(::rankwise::__private), local("group"), local("serde"));
    quote! {
        impl #private::Handle for #handle {
            fn schema() -> &'static #private::WorkerSchema {
                &__RANKWISE_TYPE.schema
            }

            fn of(#group: ::rankwise::Group) -> Self {
                Self(#group)
            }
        }

        impl #private::serde::Serialize for #handle {
            fn serialize<__S: #private::serde::Serializer>(&self, #serde: __S) -> ::core::result::Result<__S::Ok, __S::Error> {
                #private::serialize_handle(&self.0, #serde)
            }
        }

        impl<'de> #private::serde::Deserialize<'de> for #handle {
            fn deserialize<__D: #private::serde::Deserializer<'de>>(#serde: __D) -> ::core::result::Result<Self, __D::Error> {
                #private::deserialize_handle(#serde)
            }
        }
    }
}

pub fn worker(worker: &Worker) -> TokenStream {
    let name = &worker.name;
    let handle = format_ident!("{}Group", name);
    let handle_doc = format!("Calls `{name}` on every rank of a device group.");
    let (roles, role_checks) = roles(worker);
    let (functions, new) = (schema::of_worker(worker), worker.constructor.as_ref());
    let (worker_type, spawn, declaration) = match &worker.implementation {
        Implementation::Rust(ty) => {
            let registration = functions.in_rust(name, &roles, &serving::construct(ty, new));
            let object = serving::worker(ty, worker);
            (quote!(#registration #object), quote!(spawn), None)
        }
        Implementation::Python(class) => (
            functions.in_python(class, &roles),
            quote!(spawn_python),
            Some(python::declaration(class, worker)),
        ),
    };

    let travels = handle_traits(&handle);
    let cluster = local("cluster");
    let role = local("role");
    let parameters = new.map(parameters);
    let arguments = calling::same_arguments(declaration, new.map_or(&[], |new| &new.arguments));
    let methods = worker.functions.iter().enumerate().map(|(index, function)| {
        let Function { signature, .. } = function;
        let (method, cfgs, parameters) = (&signature.name, &signature.cfgs, self::parameters(signature));
        let full_name = schema::full_name(worker, signature);
        let docs = docs(signature, &format!("Calls `{full_name}`."));
        let (output, parts) = (calling::output(function), calling::parts(function));
        let id = index as u16;
        quote! {
            #(#cfgs)* #docs
            pub fn #method(&self, #parameters) -> ::rankwise::Call<#output> {
                ::rankwise::__private::call(&self.0, ::rankwise::__private::FunctionId(#id), #parts)
            }
        }
    });
    quote! {
        #[doc = #handle_doc]
        #[derive(::core::clone::Clone, ::core::fmt::Debug)]
        #[allow(dead_code, unreachable_pub)]
        pub struct #handle(::rankwise::Group);

        #[allow(dead_code, private_interfaces, unreachable_pub, unused_imports, clippy::all, clippy::pedantic)]
        const _: () = {
            use ::rankwise::__private::glue::*;
            #role_checks #worker_type

            impl #handle {
                /// Builds one object on each rank of the worker's roles, and returns when all are built.
                pub async fn spawn(
                    #cluster: &::rankwise::Cluster, #parameters
                ) -> ::core::result::Result<Self, ::rankwise::Error> {
                    ::rankwise::__private::#spawn(#cluster, &__RANKWISE_TYPE, ::core::option::Option::None, #arguments)
                        .await.map(Self)
                }

                /// As `spawn`, in `role` instead of the worker's own. For workers with one role.
                pub async fn spawn_in(
                    #cluster: &::rankwise::Cluster, #role: &str, #parameters
                ) -> ::core::result::Result<Self, ::rankwise::Error> {
                    ::rankwise::__private::#spawn(#cluster, &__RANKWISE_TYPE, ::core::option::Option::Some(#role), #arguments)
                        .await.map(Self)
                }

                #(#methods)*
            }

            #travels

            impl ::core::ops::Deref for #handle {
                type Target = ::rankwise::Group;

                fn deref(&self) -> &::rankwise::Group {
                    &self.0
                }
            }
        };
    }
}

pub fn free_function(function: &Function, visibility: &syn::Visibility) -> TokenStream {
    let Function { signature, options, .. } = function;
    let name = &signature.name;
    let role = options.group.iter();
    let roles = quote!(::rankwise::__private::roles_or_default(&[#(#role)*]));
    let registration = schema::of_free_function(function, &roles);
    let object = serving::free_function(signature);
    let cluster = local("cluster");
    let (parameters, output) = (parameters(signature), calling::output(function));
    let parts = calling::parts(function);
    let type_doc = format!("Runs the function `{name}` on a device group.");
    // A struct with braces takes the name only as a type, and sees what the function sees, unlike a module.
    quote! {
        #[doc = #type_doc]
        #[allow(non_camel_case_types, dead_code, missing_debug_implementations)]
        #visibility struct #name {}

        #[allow(dead_code, private_interfaces, unreachable_pub, unused_imports, clippy::all, clippy::pedantic)]
        const _: () = {
            use ::rankwise::__private::glue::*;
            #registration #object

            impl #name {
                /// Runs the function once on the ranks of its role, starting them if need be.
                pub fn launch(#cluster: &::rankwise::Cluster, #parameters) -> ::rankwise::Call<#output> {
                    ::rankwise::__private::launch(#cluster, &__RANKWISE_TYPE, #parts)
                }
            }
        };
    }
}
