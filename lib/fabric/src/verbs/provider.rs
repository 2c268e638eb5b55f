//! Where providers differ, and what is done about it. docs/hardware.md lists the findings.

use fabbench_sys::verbs::ibv_wc_status as Status;

/// A family of adapters, known by the vendor that a device reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Provider {
    /// mlx4 and mlx5.
    Mellanox,
    SoftRoce,
    SoftIwarp,
    /// Any other, with the most inline bytes that perftest uses on it.
    Other {
        inline: u32,
    },
}

/// This fills four 64-byte blocks of a ConnectX's queue with a write, and fits a send.
const USUAL_INLINE: u32 = 220;

pub(super) const HNS: u32 = 0x19e5;

impl Provider {
    pub(super) fn of_vendor(vendor: u32) -> Self {
        let inline = match vendor {
            0x02c9 | 0x15b3 => return Self::Mellanox,
            0xff_ffff => return Self::SoftRoce,
            0x62_6d74 => return Self::SoftIwarp,
            // cxgb4 and ionic.
            0x1425 | 0x1dd8 => USUAL_INLINE,
            // qedr.
            0x1077 => 128,
            // irdma.
            0x8086 => 101,
            // bnxt_re and erdma.
            0x14e4 | 0x1ded => 96,
            // hns.
            HNS => 32,
            _ => 0,
        };
        Self::Other { inline }
    }

    pub(super) fn is_software(self) -> bool {
        matches!(self, Self::SoftRoce | Self::SoftIwarp)
    }

    /// Whether `ibv_wr_*` is known to work for a list. bnxt_re builds only its first request rightly.
    pub(super) fn builds_lists_of_requests(self) -> bool {
        matches!(self, Self::Mellanox | Self::SoftRoce)
    }

    /// The inline sizes to ask for, in turn, since no attribute tells a device's limit.
    ///
    /// A provider's consent is not enough: bnxt_re can grant more than a slot of its queue holds.
    pub(super) fn inline_sizes(self) -> impl Iterator<Item = u32> {
        let most = if let Self::Other { inline } = self { inline } else { USUAL_INLINE };
        let smaller = [188, 96, 64, 48, 32, 0].into_iter().filter(move |&size| size < most);
        std::iter::once(most).chain(smaller)
    }

    /// A packet is sent again after 4.096 us times two to this power: 67 ms, or 1.07 s on soft-RoCE.
    ///
    /// There a busy CPU can delay an acknowledgement beyond 67 ms. If it then arrives between two
    /// retransmissions, rxe numbers the following packets wrongly and the connection fails.
    pub(super) fn ack_timeout(self) -> u8 {
        if self == Self::SoftRoce { 18 } else { 14 }
    }

    /// siw hands the pages of an unsignalled request to TCP uncopied, and TCP may read them after a
    /// later request has completed.
    pub(super) fn must_signal_every_request(self) -> bool {
        self == Self::SoftIwarp
    }

    /// The next step after a failure that a known fault of the driver can cause. `Status` is
    /// success for a message of the wrong length.
    pub(super) fn known_fault(self, status: Status) -> Option<&'static str> {
        let from_renumbering = [
            Status::IBV_WC_REM_INV_REQ_ERR,
            Status::IBV_WC_REM_OP_ERR,
            Status::IBV_WC_LOC_QP_OP_ERR,
            Status::IBV_WC_SUCCESS,
        ];
        (self == Self::SoftRoce && from_renumbering.contains(&status)).then_some(
            "The kernel's soft-RoCE driver can cause this when it sends packets again, after a \
             stall or a loss. Run again with less load on both hosts",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inline_sizes_start_at_the_limit_of_the_vendor() {
        let sizes = |vendor| Vec::from_iter(Provider::of_vendor(vendor).inline_sizes());
        assert_eq!(sizes(0x02c9), [220, 188, 96, 64, 48, 32, 0]);
        assert_eq!(sizes(0x14e4), [96, 64, 48, 32, 0]);
        assert_eq!(sizes(0x8086), [101, 96, 64, 48, 32, 0]);
        assert_eq!(sizes(0x1175), [0]);
    }

    #[test]
    fn only_soft_roce_is_blamed_for_an_invalid_request() {
        let blamed = |vendor, status| Provider::of_vendor(vendor).known_fault(status).is_some();
        assert!(blamed(0xff_ffff, Status::IBV_WC_REM_INV_REQ_ERR));
        assert!(!blamed(0xff_ffff, Status::IBV_WC_RETRY_EXC_ERR));
        assert!(!blamed(0x02c9, Status::IBV_WC_REM_INV_REQ_ERR));
    }
}
