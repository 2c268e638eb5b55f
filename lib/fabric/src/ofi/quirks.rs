//! Where single providers differ from the rest.

use crate::{Error, ErrorKind, Result};

/// Chooses OPX's adapter. The name of its domain does not: that is `hfi1`, `ib0` or `hfi1_0`,
/// depending on the release.
pub(super) const OPX_SELECT: &str = "FI_OPX_HFI_SELECT";

fn hfi_unit(device: &str) -> Option<u8> {
    device.strip_prefix("hfi1_")?.parse().ok()
}

/// The variable that makes OPX use `device`, if that is an Omni-Path adapter.
pub(super) fn opx_selection(device: &str) -> Option<(String, String)> {
    hfi_unit(device).map(|unit| (OPX_SELECT.into(), unit.to_string()))
}

/// Whether `provider` can use `device` whatever its domain is called.
pub(super) fn is_selected_by_variable(provider: &str, device: &str) -> bool {
    provider == "opx" && hfi_unit(device).is_some()
}

/// The device that `provider` will use on `domain`. `selection` is the value of [`OPX_SELECT`].
///
/// Fails if that is not the one that was `asked` for.
pub(super) fn device(
    provider: &str,
    domain: &str,
    asked: Option<&str>,
    selection: Option<String>,
) -> Result<String> {
    if provider != "opx" {
        return Ok(domain.into());
    }
    let selected = selection.as_deref().and_then(|unit| unit.parse::<u8>().ok());
    match asked.and_then(hfi_unit) {
        Some(unit) if selected != Some(unit) => {
            let state = selection.map_or("is not set".into(), |value| format!("is {value:?}"));
            let cause = format!("opx cannot use hfi1_{unit}, because {OPX_SELECT} {state}");
            Err(Error::new(ErrorKind::InvalidInput, cause)
                .advise(format_args!("Set {OPX_SELECT}={unit}, or leave out --device")))
        }
        // Left to itself, OPX takes the adapter nearest to the CPU, and does not say which.
        _ => Ok(selected.map_or("hfi1".into(), |unit| format!("hfi1_{unit}"))),
    }
}

/// The kernel's name for the adapter of a domain. Some providers add the kind of endpoint to it.
pub(crate) fn adapter_of_domain(domain: &str) -> &str {
    let suffixes = ["-rdm", "-dgrm", "-dgram", "-xrc"];
    suffixes.iter().find_map(|suffix| domain.strip_suffix(suffix)).unwrap_or(domain)
}

/// The size to ask of a completion queue for this many pending posts. 0 leaves it to the provider.
///
/// cxi sizes its hardware event queue by it. Unexpected messages use that queue too, and an
/// overflow is fatal, so cxi keeps its own default of 131,072 (`FI_CXI_DEFAULT_CQ_SIZE`).
pub(super) fn completion_queue_size(provider: &str, posts: usize) -> usize {
    if provider == "cxi" { 0 } else { posts }
}

/// Names the cause of a failure of `fi_domain`, where the error number alone would mislead.
pub(super) fn explain_domain_error(provider: &str, error: Error) -> Error {
    if provider != "cxi" || error.errno() != Some(libc::ENOSYS) {
        return error;
    }
    let cause = format!("this job has no Slingshot VNI (virtual network): {}", error.cause());
    Error::new(ErrorKind::Unavailable, cause).advise(
        "Start fabbench with srun or mpiexec, which set SLINGSHOT_VNIS. On one node, Slurm needs \
         `srun --network=single_node_vni`. Over ssh, the adapter's default service must be enabled",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Description;
    use crate::ofi::Config;

    #[test]
    fn opx_takes_its_adapter_from_the_variable_in_every_release() {
        let config = Config { domain: Some("hfi1_1".into()), ..Config::default() };
        assert!(config.environment(0, 1, 2).contains(&(OPX_SELECT.into(), "1".into())));
        for domain in ["hfi1", "ib0", "hfi1_0"] {
            let device =
                |asked, set: Option<&str>| device("opx", domain, asked, set.map(Into::into));
            assert_eq!(device(Some("hfi1_1"), Some("1")).unwrap(), "hfi1_1");
            assert_eq!(device(None, Some("1")).unwrap(), "hfi1_1");
            assert_eq!(device(None, None).unwrap(), "hfi1");
            for other in [None, Some("0"), Some("numa:0:0,default")] {
                let error = device(Some("hfi1_1"), other).unwrap_err();
                assert!(error.to_string().contains("Set FI_OPX_HFI_SELECT=1"), "{error}");
            }
        }
    }

    #[test]
    fn the_adapter_has_its_name_in_sysfs() {
        for (device, adapter) in [
            ("cxi/cxi2", "cxi2"),
            ("efa/rdmap16s27-rdm", "rdmap16s27"),
            ("verbs/mlx5_0-dgram", "mlx5_0"),
            ("tcp/br-lan", "br-lan"),
            ("mlx5_1", "mlx5_1"),
        ] {
            let description = Description { device: Some(device.into()), ..Default::default() };
            assert_eq!(description.adapter(), Some(adapter));
        }
    }

    #[test]
    fn only_cxi_means_a_missing_vni_by_function_not_implemented() {
        let explain = |provider, errno| {
            let error = Error::new(ErrorKind::Transfer, "fi_domain failed").with_errno(errno);
            explain_domain_error(provider, error).to_string().contains("single_node_vni")
        };
        assert!(explain("cxi", libc::ENOSYS));
        assert!(!explain("cxi", libc::ENOMEM) && !explain("verbs", libc::ENOSYS));
    }
}
