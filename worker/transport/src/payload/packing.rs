//! Several payloads in one frame, each with its own references.

use rankwise_proto::messages::gateway::Packed;

use super::encoded::Payload;

impl Payload {
    /// One that has all their bytes and handles, and where each is in it. A single one stays as it is, with no place.
    pub fn pack(mut payloads: Vec<Self>) -> (Self, Vec<Packed>) {
        if payloads.len() == 1 {
            return (payloads.swap_remove(0), Vec::new());
        }
        let (mut bundle, places) = Self::bundle(payloads.iter());
        let mut packed = Vec::with_capacity(places.len());
        for (payload, place) in payloads.iter().zip(places) {
            bundle.share_handles(payload);
            let references = payload.attachments.iter().flat_map(|own| own.handles.keys().copied()).collect();
            packed.push(Packed { place, references });
        }
        (bundle, packed)
    }

    /// Undoes [`Self::pack`]. `None` if a place is not within it.
    pub fn unpack(self, packed: &[Packed]) -> Option<Vec<Self>> {
        if packed.is_empty() {
            return Some(vec![self]);
        }
        let unpack = |Packed { place, references }: &Packed| {
            let mut payload = self.unbundle(place)?;
            for &id in references {
                if let Some(handle) = self.handle(id) {
                    payload.attach_handle(id, handle.clone());
                }
            }
            Some(payload)
        };
        packed.iter().map(unpack).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rankwise_proto::ids::RemoteId;

    use super::*;

    #[test]
    fn each_gets_back_its_own_values_and_handles() {
        let payloads = (0..3_u64).map(|number| {
            let mut payload = Payload::of(&vec![number; 10_000 * number as usize]).unwrap();
            payload.attach_handle(RemoteId(0, number), Arc::new(number));
            payload
        });
        let (bundle, packed) = Payload::pack(payloads.collect());
        for (number, payload) in (0_u64..).zip(bundle.unpack(&packed).unwrap()) {
            assert_eq!(payload.value::<Vec<u64>>().unwrap(), vec![number; 10_000 * number as usize]);
            assert_eq!(
                Vec::from_iter(payload.handles().map(|handle| handle.downcast_ref())),
                [Some(&number)]
            );
        }
        assert!(Payload::default().unpack(&packed).is_none());
    }
}
