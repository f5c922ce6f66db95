<?xml version="1.0" encoding="UTF-8"?>
<!--
  Fast DDS profile for images and clouds. The default shared-memory segment (512 KB) is smaller than one
  message, so best-effort subscribers lose most messages and reliable ones wait for retransmissions.

  It takes effect in the publisher. The node and the player load it automatically; set it for drivers too:
    export FASTDDS_DEFAULT_PROFILES_FILE=/path/to/fastdds.xml    (Humble, Jazzy: FASTRTPS_DEFAULT_PROFILES_FILE)
  Each process then allocates 32 MB of /dev/shm.
-->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
    <!-- Without UDP, other hosts would receive nothing. -->
    <transport_descriptor>
      <transport_id>udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_messages" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
        <transport_id>udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
