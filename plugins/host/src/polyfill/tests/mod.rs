mod abi;
mod metering;
mod plan;
