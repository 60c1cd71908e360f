//! The agent card.

use super::message::Metadata;
use crate::proto_message;
use std::collections::BTreeMap;

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AgentCard {
        pub name: String,
        pub description: String,
        #[serde(alias = "supported_interfaces")]
        pub supported_interfaces: Vec<AgentInterface>,
        pub provider: Option<AgentProvider>,
        pub version: String,
        #[serde(alias = "documentation_url")]
        pub documentation_url: Option<String>,
        pub capabilities: AgentCapabilities,
        #[serde(alias = "security_schemes")]
        pub security_schemes: BTreeMap<String, SecurityScheme>,
        #[serde(alias = "security_requirements")]
        pub security_requirements: Vec<SecurityRequirement>,
        #[serde(alias = "default_input_modes")]
        pub default_input_modes: Vec<String>,
        #[serde(alias = "default_output_modes")]
        pub default_output_modes: Vec<String>,
        pub skills: Vec<AgentSkill>,
        pub signatures: Vec<AgentCardSignature>,
        #[serde(alias = "icon_url")]
        pub icon_url: Option<String>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AgentInterface {
        pub url: String,
        #[serde(alias = "protocol_binding")]
        pub protocol_binding: String,
        pub tenant: String,
        #[serde(alias = "protocol_version")]
        pub protocol_version: String,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AgentProvider {
        pub url: String,
        pub organization: String,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AgentCapabilities {
        pub streaming: Option<bool>,
        #[serde(alias = "push_notifications")]
        pub push_notifications: Option<bool>,
        pub extensions: Vec<AgentExtension>,
        #[serde(alias = "extended_agent_card")]
        pub extended_agent_card: Option<bool>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AgentExtension {
        pub uri: String,
        pub description: String,
        pub required: bool,
        pub params: Option<Metadata>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AgentSkill {
        pub id: String,
        pub name: String,
        pub description: String,
        pub tags: Vec<String>,
        pub examples: Vec<String>,
        #[serde(alias = "input_modes")]
        pub input_modes: Vec<String>,
        #[serde(alias = "output_modes")]
        pub output_modes: Vec<String>,
        #[serde(alias = "security_requirements")]
        pub security_requirements: Vec<SecurityRequirement>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AgentCardSignature {
        pub protected: String,
        pub signature: String,
        pub header: Option<Metadata>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct SecurityRequirement {
        pub schemes: BTreeMap<String, StringList>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct StringList {
        pub list: Vec<String>,
    }
}

proto_message! {
    /// One field is set. The kinds that Turnbridge does not offer are kept as untyped JSON.
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct SecurityScheme {
        #[serde(alias = "http_auth_security_scheme")]
        pub http_auth_security_scheme: Option<HttpAuthSecurityScheme>,
        #[serde(alias = "api_key_security_scheme")]
        pub api_key_security_scheme: Option<Metadata>,
        #[serde(alias = "oauth2_security_scheme")]
        pub oauth2_security_scheme: Option<Metadata>,
        #[serde(alias = "open_id_connect_security_scheme")]
        pub open_id_connect_security_scheme: Option<Metadata>,
        #[serde(alias = "mtls_security_scheme")]
        pub mtls_security_scheme: Option<Metadata>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct HttpAuthSecurityScheme {
        pub description: String,
        pub scheme: String,
        #[serde(alias = "bearer_format")]
        pub bearer_format: String,
    }
}
