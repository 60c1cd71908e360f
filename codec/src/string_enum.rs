//! Enums that are a string on the wire, parsed in any letter case.

/// Declares such an enum, with `strum`'s conversions and one spelling for each variant in serde and in the schema.
macro_rules! string_enum {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)+ }) => {
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray, strum::VariantNames)]
        #[strum(ascii_case_insensitive, parse_err_ty = String)]
        #[strum(parse_err_fn = crate::string_enum::describe_unknown_variant::<$name>)]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $text)] #[strum(serialize = $text)] $variant,)+
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            /// The spelling on the wire.
            pub fn as_str(self) -> &'static str {
                self.into()
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(deserializer)?;
                text.trim().parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use string_enum;

pub(crate) fn describe_unknown_variant<T: strum::VariantNames>(text: &str) -> String {
    format!("{text:?} is not one of: {}", T::VARIANTS.join(", "))
}
